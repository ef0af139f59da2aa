"""DDP's communication hooks that send gradients as bf16."""

import functools
from collections.abc import Callable
from typing import Any

from ds_mps.patching import patch


@patch(
    "torch.nn.parallel.distributed:DistributedDataParallel._check_comm_hook",
    why="DDP allows its bf16 hooks only with NCCL or XCCL, although our collectives carry bf16.",
    remove_when="DDP asks the backend whether it has bf16.",
)
def ddp_allows_bf16_hooks(original: Callable[..., None], model: Any, hook: Callable[..., Any]) -> None:
    if model.device_type == "mps" and callable(hook):
        # DDP knows those hooks by name. Its other checks read the signature, which this keeps.
        hook = functools.wraps(hook)(functools.partial(hook))
        hook.__name__ = "hook"
    original(model, hook)
