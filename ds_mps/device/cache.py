"""Keeps memory level when shapes vary.

A Mac keeps every freed block and every graph that it has compiled, so each new sequence length adds to the
driver's memory until `empty_cache` is called.
"""

import contextlib
from collections.abc import Iterator

import torch

from ds_mps.device import memory

# Both are shares of the budget.
_FULL, _GROWTH = 0.8, 0.05
# What one step needs is measured again after this many, since an evaluation may have inflated it.
STEPS_TRUSTED = 100


class Trimmer:
    """Emptying drains the GPU and costs a recompilation, so it is not repeated for what one step needs."""

    def __init__(self) -> None:
        self._one_step_needs: int | None = 0  # None from an emptying until the next step has shown it.
        self._steps_since_measured = 0
        self._open_steps = 0

    def end_step(self) -> None:
        if self._open_steps:
            return
        held, budget = torch.mps.driver_allocated_memory(), memory.budget()
        if self._one_step_needs is None:
            self._one_step_needs, self._steps_since_measured = held, 0
            return
        self._steps_since_measured += 1
        needed = self._one_step_needs if self._steps_since_measured < STEPS_TRUSTED else 0
        if held > max(_FULL * budget, needed + _GROWTH * budget):
            torch.mps.empty_cache()
            self._one_step_needs = None

    @contextlib.contextmanager
    def one_step(self) -> Iterator[None]:
        """For a step that is made of several optimizers' steps."""
        self._open_steps += 1
        try:
            yield
        finally:
            self._open_steps -= 1
        self.end_step()


trimmer = Trimmer()
