"""`ds_mps.DiLoCo`, for plain PyTorch and Accelerate loops."""

import contextlib
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from ds_mps.comm import advice
from ds_mps.diloco import consistency, files, last_load, patches
from ds_mps.diloco.last_load import unwrapped
from ds_mps.diloco.options import Options
from ds_mps.diloco.worker import Worker
from ds_mps.errors import ConfigError

_running: "weakref.WeakKeyDictionary[Any, DiLoCo]" = weakref.WeakKeyDictionary()


def _mark_updated(optimizer: Any, *_: Any) -> None:
    """A fused optimizer changes parameters without raising their versions."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    torch.autograd.graph.increment_version([each for each in parameters if each.grad is not None])


def _share_state_at_next_synchronous_step(optimizer: Any, device: torch.device) -> None:
    """Under DDP, equal gradients keep the ranks equal only if their optimizers are. Most never step again."""
    due = True

    def share(optimizer: Any, *_: Any) -> None:
        nonlocal due
        if due and optimizer not in _running:
            due = False
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            state = (value for each in parameters for value in optimizer.state.get(each, {}).values())
            consistency.broadcast_differing(filter(torch.is_tensor, state), device)

    optimizer.register_step_pre_hook(share)


def _refuse_unsupported(model: Any, optimizers: list[Any]) -> None:
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise ConfigError(
            f"DiLoCo needs a torch.nn.Module with parameters, and got a {type(model).__name__}."
        )
    if hasattr(model, "zero_optimization_stage"):
        raise ConfigError(
            'A DeepSpeed engine takes DiLoCo from its config: add "ds_mps": {"diloco": {"every": 50}} there, '
            "and remove ds_mps.DiLoCo."
        )
    if not optimizers or not all(isinstance(optimizer, torch.optim.Optimizer) for optimizer in optimizers):
        raise ConfigError("DiLoCo needs the model's torch.optim.Optimizer, or a list of its optimizers.")
    if any(hasattr(part, "device_mesh") or hasattr(part, "_is_flat_param") for part in model.parameters()):
        raise ConfigError(
            "DiLoCo needs a whole replica on each rank, and this model is sharded. Remove FSDP or tensor "
            "parallelism, or train synchronously."
        )


class DiLoCo:
    """Inside the block each rank trains alone, and every `every` optimizer steps they take an outer step.

    `model` may be wrapped in DistributedDataParallel. The ranks leave the block with the same weights.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        *,
        every: int = Options.every,
        outer_lr: float = Options.outer_lr,
        outer_momentum: float = Options.outer_momentum,
        wire: str = Options.wire,
    ) -> None:
        given = optimizer if isinstance(optimizer, Sequence) else [optimizer]
        self._optimizers = [unwrapped(each) for each in given]
        _refuse_unsupported(model, self._optimizers)
        self._replicators = [part for part in model.modules() if isinstance(part, DistributedDataParallel)]
        module = self._replicators[0].module if self._replicators[:1] == [model] else model
        self._worker = Worker(module, self._optimizers, Options(every, outer_lr, outer_momentum, wire))
        self._stepped: set[int] = set()
        self._steps_seen = 0

    def __enter__(self) -> "DiLoCo":
        if any(optimizer in _running for optimizer in self._optimizers):
            raise ConfigError("This optimizer is already inside a DiLoCo block. Use one block at a time.")
        worker = self._worker
        if os.environ.get("WORLD_SIZE", "1") != "1" and not dist.is_initialized():
            raise ConfigError(
                "This process is one of several ranks, but has no process group, so it would train alone. "
                "Call torch.distributed.init_process_group(), or make the Accelerator, before DiLoCo."
            )
        patches.start()
        if folder := last_load.take(self._optimizers[0]):
            self._load(folder)
        if worker.workers > 1:
            # A resumed worker's own weights and buffers differ on purpose.
            own = {id(master) for master in worker.masters()} if worker.steps else set()
            buffers = [] if worker.steps or worker.rounds else list(worker.module.buffers())
            parameters = [part for part in worker.module.parameters() if id(part) not in own]
            consistency.broadcast_differing([*parameters, *buffers], worker.device)
        masters = {id(master) for master in worker.masters()}
        self._bystanders = [
            (name, parameter, parameter._version)
            for name, parameter in worker.module.named_parameters()
            if parameter.requires_grad and id(parameter) not in masters
        ]
        with contextlib.ExitStack() as stack:
            stack.callback(worker.watch())
            stack.enter_context(register_optimizer_step_post_hook(self._note_other_optimizer))
            for replicator in self._replicators:
                stack.enter_context(replicator.no_sync())
                replicator.require_forward_param_sync = False  # Or the first forward broadcasts buffers.
            for optimizer in self._optimizers:
                _running[optimizer] = self
                stack.callback(_running.pop, optimizer)
                stack.enter_context(optimizer.register_step_pre_hook(self._before_step))
                stack.enter_context(optimizer.register_step_post_hook(self._after_step))
                stack.callback(advice.count_rounds(optimizer, worker.options.every))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            if error_type is None:  # After an error the other ranks may never come.
                self.synchronize()
                for optimizer in self._optimizers if self._replicators and self._worker.workers > 1 else []:
                    _share_state_at_next_synchronous_step(optimizer, self._worker.device)

    def merged(self) -> contextlib.AbstractContextManager[None]:
        """On every rank: a block in which the model holds the workers' mean. Training is not affected."""
        return self._worker.merged()

    def synchronize(self) -> None:
        """On every rank: end the round now, with the mean of the workers' weights."""
        self._worker.synchronize()

    def state_dict(self) -> dict[str, Any]:
        """This rank's trainable weights, buffers, optimizer state and outer state, for a file of its own."""
        return {
            **self._worker.state_dict(),
            "inner": [optimizer.state_dict() for optimizer in self._optimizers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._worker.load_state_dict(state)
        for optimizer, saved in zip(self._optimizers, state["inner"], strict=True):
            optimizer.load_state_dict(saved)

    def _load(self, folder: Path) -> None:
        if state := files.read(folder, self._worker, weights_only=True):
            self.load_state_dict(state)
        else:
            self._worker.restart()

    def _before_step(self, *_: Any) -> None:
        self._worker.before_inner_step()

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        self._steps_seen += 1
        self._stepped.add(id(optimizer))
        if len(self._stepped) == len(self._optimizers):
            self._stepped.clear()
            self._refuse_other_optimizers()
            self._worker.after_inner_step()

    def _note_other_optimizer(self, optimizer: Any, *_: Any) -> None:
        if self._bystanders and unwrapped(optimizer) not in self._optimizers:
            _mark_updated(optimizer)

    def _refuse_other_optimizers(self) -> None:
        for name, parameter, version in self._bystanders:
            if parameter._version != version and not any(parameter is own for own in self._worker.masters()):
                raise ConfigError(
                    f"{name} is being changed, but not by an optimizer that DiLoCo was given, so the ranks "
                    "would never merge it. Pass all of the model's optimizers, as a list."
                )


@contextlib.contextmanager
def counted_even_if_skipped(optimizer: Any) -> Iterator[None]:
    """A loss scaler skips a step on one rank only. It must count, or the ranks would miss each other."""
    optimizer = unwrapped(optimizer)
    diloco = _running.get(optimizer)
    seen = diloco._steps_seen if diloco else None
    yield
    if diloco and diloco._steps_seen == seen:
        diloco._before_step()
        diloco._after_step(optimizer)


def save_workers(folder: Path, optimizers: Sequence[Any]) -> None:
    """Add this worker's file to a checkpoint of `optimizers`."""
    for diloco in {_running[each] for each in map(unwrapped, optimizers) if each in _running}:
        files.write(folder, diloco._worker, diloco.state_dict())


def load_workers(folder: Path, optimizers: Sequence[Any]) -> None:
    """Load this worker's file now if it is inside a block. Otherwise `last_load` keeps the folder."""
    for diloco in {_running[each] for each in map(unwrapped, optimizers) if each in _running}:
        last_load.take(diloco._optimizers[0])
        diloco._load(folder)
