"""A warning from `Accelerator.prepare`, and so from Trainer, when the model cannot fit."""

from collections.abc import Callable
from typing import Any

from ds_mps.patching import Group, Order

WARNING = Group("accelerate-memory-warning", "the warning of a model that cannot fit", advisory=True)


@WARNING.patch(
    "accelerate:Accelerator.prepare",
    why="macOS kills a job that outgrows its memory with no traceback, so the cause must be named first.",
    remove_when="Accelerate compares the size of the model states with the device's memory.",
    uses=["_models", "_optimizers"],
    order=Order.OUTER,
)
def warn_of_prepared_model_too_big(
    original: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any
) -> Any:
    import torch
    from accelerate import DistributedType

    from ds_mps.estimate.warning import warn_if_too_big_for_torch

    if not hasattr(accelerator, "distributed_type"):  # Its state was reset, as Accelerate's error will say.
        return original(accelerator, *args, **kwargs)
    # A script may prepare its model and its optimizer in separate calls.
    known = [*accelerator._models, *accelerator._optimizers, *args]
    optimizers = [each for each in known if isinstance(each, torch.optim.Optimizer)]
    kind, ranks = accelerator.distributed_type, accelerator.num_processes
    if optimizers and kind != DistributedType.DEEPSPEED:  # DeepSpeed's engine warns by itself.
        models = [each for each in known if isinstance(each, torch.nn.Module)]
        shards = ranks if kind == DistributedType.FSDP else 1
        views = getattr(accelerator.ddp_handler, "gradient_as_bucket_view", False)
        warn_if_too_big_for_torch(models, optimizers, shards, has_buckets=ranks > shards and not views)
    return original(accelerator, *args, **kwargs)
