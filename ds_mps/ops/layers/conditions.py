"""When a layer may take its fused form: only where a script could not tell it from the plain one."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

from ds_mps import settings

_CLASSES = (Tensor, nn.Parameter, FakeTensor)
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_was_fused: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


def may_fuse(*tensors: Any) -> bool:
    if is_transformed() or not are_ordinary(*tensors):
        return False
    if torch.is_inference_mode_enabled() and torch.is_grad_enabled():
        return False  # torch's operators then save nothing, while an autograd function tries to, and raises.
    return settings.FUSED_LAYERS.get()


def is_transformed() -> bool:
    """Whether a compiler, a tracer or torch.func is at work. They need to see torch's own operators."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


def are_ordinary(*tensors: Any) -> bool:
    for x in tensors:
        if type(x) not in _CLASSES or x.dtype not in _DTYPES or not is_on_device(x):
            return False
        if x.layout is not torch.strided or x.is_nested or not x.numel():
            return False
    return True


def in_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Quicker than a `to` that has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def is_on_device(tensor: Tensor) -> bool:
    return tensor.is_mps


def are_unwatched(*modules: nn.Module) -> bool:
    """Whether calling each of them would run its class's `forward` and nothing else."""
    for x in modules:
        if x._forward_hooks or x._forward_pre_hooks or x._backward_hooks or x._backward_pre_hooks:
            return False
        if "forward" in x.__dict__:
            return False
    return not (
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def steady_choice(layer: nn.Module, is_unwatched: bool) -> bool:
    """Whether to fuse `layer`, given that a hook may come or go between a pass and its recomputation.

    Checkpointing needs both to save the same tensors. So a recomputation repeats the forward pass's
    choice, and a checkpointed layer that has once run with a hook stays plain.
    """
    if not (torch.is_grad_enabled() and has_saved_tensor_hooks()):
        return is_unwatched
    if torch._C._current_graph_task_id() != -1:
        return _was_fused.get(layer, is_unwatched)
    _was_fused[layer] = choice = is_unwatched and _was_fused.get(layer, True)
    return choice
