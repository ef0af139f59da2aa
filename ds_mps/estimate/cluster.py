"""The Macs that a job is to run on."""

from collections.abc import Sequence
from typing import NamedTuple


class Cluster(NamedTuple):
    """`slots` and `budget` are those of the Mac with the least memory for each of its ranks."""

    macs: int
    ranks: int
    slots: int
    budget: int

    @property
    def rank_budget(self) -> int:
        return self.budget // self.slots

    @classmethod
    def alike(cls, macs: int, budget: int, slots: int = 1) -> "Cluster":
        return cls(macs, macs * slots, slots, budget)

    @classmethod
    def of(cls, budgets: Sequence[int], slots: Sequence[int]) -> "Cluster":
        budget, its_slots = min(zip(budgets, slots, strict=True), key=lambda mac: mac[0] / mac[1])
        return cls(len(budgets), sum(slots), its_slots, budget)
