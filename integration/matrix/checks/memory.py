"""Memory over a long run in which sequences keep changing length."""

import gc
import itertools
import random

import psutil
import torch
import torch.distributed as dist
from torch import nn

from integration.matrix.checks import problem
from tests.support import training
from tests.support.ranks import is_emulated

STEPS, SETTLED = 500, 260  # Adam's cache of step numbers, 2 KiB, is full from step 256.
VOCABULARY, WIDTH, LONGEST = 61, 32, 256
KIB = 1024
# Over 240 steps, these catch the smallest tensor kept on the device each step, or 9 KiB a step on the host.
# The host's allocator takes memory from the system in pieces of up to 1 MiB.
# A Mac's device allocator may add one heap, of 32 MiB at these sizes, and the process is charged for it.
HEAP = 0 if is_emulated() else 32 * 1024 * KIB
ALLOWED_GROWTH = {"device": HEAP, "process": HEAP + 2048 * KIB}


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        hidden = nn.functional.scaled_dot_product_attention(hidden, hidden, hidden, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1).float(), tokens.flatten())


def levels_off(case):
    # Every length comes up before the first measurement, since a Mac keeps a compiled graph for each.
    lengths = itertools.cycle(random.Random(dist.get_rank()).sample(range(2, LONGEST + 1), LONGEST - 1))
    levels, losses = [], []
    with problem.engine_for(problem.config(case, accumulation=1), training.make_model(Attending)) as engine:
        for step in range(1, STEPS + 1):
            measured = step in (SETTLED, STEPS)
            tokens = torch.randint(VOCABULARY, (1, LONGEST if measured else next(lengths)))
            losses.append(problem.take_step(engine, [[tokens.to("mps")]]))
            if measured:
                gc.collect()
                process = psutil.Process().memory_info().rss
                levels.append({"device": torch.mps.driver_allocated_memory(), "process": process})
    growth = {kind: levels[1][kind] - levels[0][kind] for kind in ALLOWED_GROWTH}
    assert losses[-1] < losses[0] / 4
    assert all(growth[kind] <= allowed for kind, allowed in ALLOWED_GROWTH.items()), f"grew by {growth} bytes"
    return ", ".join(f"{kind} {grown / KIB:+.0f} KiB" for kind, grown in growth.items())
