"""The four regions of tensor parallelism. Each is one collective forward and its mirror image backward."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

__all__ = [
    "copy_to_model_parallel_region",
    "gather_from_model_parallel_region",
    "reduce_from_model_parallel_region",
    "scatter_to_model_parallel_region",
]
Group = dist.ProcessGroup | None
_Action = Callable[[torch.Tensor, Group], torch.Tensor]


def copy_to_model_parallel_region(tensor: torch.Tensor, group: Group = None) -> torch.Tensor:
    """The tensor as it is; its gradient is summed over the group."""
    return _cross(tensor, group, _keep, _sum)


def reduce_from_model_parallel_region(tensor: torch.Tensor, group: Group = None) -> torch.Tensor:
    """The sum over the group; its gradient passes through."""
    return _cross(tensor, group, _sum, _keep)


def scatter_to_model_parallel_region(tensor: torch.Tensor, group: Group = None) -> torch.Tensor:
    """This rank's slice of the last dimension; its gradient is gathered."""
    return _cross(tensor, group, _split, _gather)


def gather_from_model_parallel_region(tensor: torch.Tensor, group: Group = None) -> torch.Tensor:
    """All ranks' tensors joined on the last dimension; its gradient is split."""
    return _cross(tensor, group, _gather, _split)


def _cross(tensor: torch.Tensor, group: Group, forward: _Action, backward: _Action) -> torch.Tensor:
    ranks = dist.get_world_size(group)
    if ranks < 0:
        raise ValueError("This rank is not in the group it passed. Call this only on the group's ranks.")
    return tensor if ranks == 1 else _Boundary.apply(tensor, group, forward, backward)


class _Boundary(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, group: Group, forward: _Action, backward: _Action
    ) -> torch.Tensor:
        ctx.mirrored = group, backward, forward
        return forward(tensor, group)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return _Boundary.apply(gradients[0], *ctx.mirrored), None, None, None


def _keep(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    return tensor


def _sum(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _split(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    ranks = dist.get_world_size(group)
    if tensor.dim() == 0 or tensor.shape[-1] % ranks:
        raise ValueError(
            f"Cannot split the last dimension of shape {tuple(tensor.shape)} among {ranks} ranks, because it "
            f"does not divide. Pad it to a multiple of {ranks}, or use another number of ranks."
        )
    return tensor.tensor_split(ranks, -1)[dist.get_rank(group)].clone(memory_format=torch.contiguous_format)


def _gather(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    tensor = tensor.contiguous()
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, tensor, group=group)
    return torch.cat(parts, -1)
