"""Tells whether one of PEFT's LoRA layers holds a plain adapter that nothing watches, and runs it if so."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from ds_mps.ops.authorship import LIBRARIES, user_code_in
from ds_mps.ops.layers import conditions, lora
from ds_mps.ops.layers.conditions import in_dtype


def lean_forward(layer: Any, x: Any) -> Tensor | None:
    """None if the call must stay PEFT's."""
    name = _only_plain_adapter(layer) if conditions.may_fuse(x) else None
    if name is None:
        return None
    down, up = layer.lora_A[name], layer.lora_B[name]
    if type(down) is not nn.Linear or type(up) is not nn.Linear:
        return None
    a, b = down.weight, up.weight
    if torch.is_autocast_enabled(device := "mps" if x.is_mps else "cpu"):
        dtype = torch.get_autocast_dtype(device)
    elif (dtype := x.dtype) != a.dtype or dtype != b.dtype:
        return None  # The script has asked for an adapter that is more exact than its base layer.

    base, dropout, scale = layer.base_layer, layer.lora_dropout[name], layer.scaling[name]
    base_kind: Any = type(base)
    dropout_kind: Any = type(dropout)
    if not _are_usual(base_kind, dropout_kind, base_kind.forward, dropout_kind.forward, nn.Linear.forward):
        return None
    if not conditions.steady_choice(layer, conditions.are_unwatched(layer, base, down, up, dropout)):
        return None
    if down.bias is not None or up.bias is not None or not isinstance(scale, int | float):
        return None
    is_dense, drops = base_kind is nn.Linear, dropout_kind is nn.Dropout and dropout.training
    weights = (a, b, base.weight) if is_dense else (a, b)
    if (drops and dropout.inplace) or not conditions.are_ordinary(*weights) or x.shape[-1:] != a.shape[1:]:
        return None
    if not lora.is_trusted(x, dtype):
        return None

    dropped = in_dtype(dropout(x) if drops else x, dtype)
    if dropped is x and x.dtype != a.dtype and torch.is_grad_enabled() and not _is_inside_a_block():
        # PEFT's adapter saves a cast of its input, which leaves a script free to write `x += layer(x)`.
        x = dropped = x.clone()
    a, b = in_dtype(a, dtype), in_dtype(b, dtype)
    if is_dense and not drops:
        x, weight = dropped, weights[-1]  # One cast serves both.
        if base.bias is None and weight.dtype == dtype and not weight.requires_grad:
            return lora.adapted_frozen(weight, x, a, b, scale)
    return lora.adapted(base, x, dropped, a, b, scale)


def _is_inside_a_block() -> bool:
    """Whether transformers wrote the two nearest modules that are running, such as an MLP and its block.

    Neither edits the layer's input. If a script still does, the backward pass raises an error.
    """
    frame, callers = sys._getframe().f_back, 0
    while frame is not None and callers < 2:
        module = frame.f_globals.get("__name__", "")
        # A recomputation has other frames beyond the checkpoint, and must get the same answer.
        if module.partition(".")[0] not in LIBRARIES or module == "torch.utils.checkpoint":
            return False
        callers += module.startswith("transformers.models.") or frame.f_code.co_name == "fused_layer"
        frame = frame.f_back
    return callers == 2


def _only_plain_adapter(layer: Any) -> str | None:
    names = layer.active_adapters
    is_plain = (
        type(layer).__module__ in ("peft.tuners.lora.layer", "peft.tuners.lora.bnb")
        and len(names) == 1
        and names[0] in layer.lora_A
        and names[0] not in layer.lora_variant
        and not (layer.disable_adapters or layer.merged)
    )
    return names[0] if is_plain else None


@functools.cache
def _are_usual(base: type, dropout: type, *forwards: Any) -> bool:
    # The base layer gets its input as a matrix. Ours is the stand-in for 4-bit layers that `estimate` traces.
    is_linear = base is nn.Linear or base.__module__.startswith(("bitsandbytes.", "ds_mps."))
    return is_linear and dropout in (nn.Identity, nn.Dropout) and not any(map(user_code_in, forwards))
