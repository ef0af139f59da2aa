"""The GPU's share of memory, divided among the ranks on one Mac."""

import os

import torch

from ds_mps.host.local_ranks import local_rank_count

# torch's defaults, as multiples of the recommended maximum. The low one may not exceed the high one.
_WATERMARKS = {"PYTORCH_MPS_HIGH_WATERMARK_RATIO": 1.7, "PYTORCH_MPS_LOW_WATERMARK_RATIO": 1.4}


def budget() -> int:
    """The bytes that this rank should plan with."""
    return torch.mps.recommended_max_memory() // local_rank_count()


def available() -> int:
    return max(0, budget() - torch.mps.driver_allocated_memory())


def share_allocation_limit() -> None:
    """Let the local ranks together allocate what one process may, unless the user set a limit.

    Otherwise each may take more than the Mac has, and macOS kills the job with no traceback. The
    allocator reads these variables when it first runs.
    """
    ranks = local_rank_count()
    if ranks > 1 and not any(name in os.environ for name in _WATERMARKS):
        os.environ.update({name: f"{ratio / ranks:.4f}" for name, ratio in _WATERMARKS.items()})
