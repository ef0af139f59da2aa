"""`scaled_dot_product_attention`, whose body on Linux knows nothing of mps."""

from typing import Any

import torch


def _math_path(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    math = torch.ops.aten._scaled_dot_product_attention_math
    with torch._C._DisableAutocast():  # It has cast the arguments already.
        return math(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]


def register(aten: torch.library.Library) -> None:
    for key in ("MPS", "AutogradMPS"):
        aten.impl("scaled_dot_product_attention", _math_path, key)
