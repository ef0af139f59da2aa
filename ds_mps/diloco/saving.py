"""A state dict of the merged model that stays so when the worker goes back to its own weights."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ds_mps.diloco.worker import worker_of


def merged_state_dict(model: nn.Module, take: Callable[[], Any]) -> Any:
    worker = worker_of(model)
    if worker is None or not worker.is_apart:
        return take()
    with worker.merged_if_all_ask("get_state_dict"):
        state = take()
        live = {part.untyped_storage() for part in model.parameters() if part.requires_grad}
        copies: dict[Any, Tensor] = {}  # Tied weights stay tied.
        for name, value in state.items():
            if isinstance(value, Tensor) and value.untyped_storage() in live:
                place = (value.untyped_storage(), value.storage_offset(), value.shape, value.stride())
                if place not in copies:
                    copies[place] = value.clone()
                state[name] = copies[place]
        return state
