"""DeepSpeed's activation checkpointing."""

from types import SimpleNamespace

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

from integration.matrix.checks import problem
from tests.support import training

# Partitioning splits a saved input among the ranks that hold the same one. Here, that is all of them.
ALL_RANKS = SimpleNamespace(
    get_model_parallel_rank=dist.get_rank,
    get_model_parallel_world_size=dist.get_world_size,
    get_model_parallel_group=lambda: dist.group.WORLD,
)


class Checkpointed(training.Classifier):
    def __init__(self, checkpoint, dropout=0.0):
        super().__init__()
        self.checkpoint, self.dropout, self.runs = checkpoint, dropout, 0

    def middle(self, hidden):
        self.runs += 1
        return self.layers[1:5](nn.functional.dropout(hidden, self.dropout))

    def forward(self, inputs, labels):
        hidden = self.layers[0](inputs)
        given = hidden
        hidden = self.checkpoint(self.middle, given) if self.checkpoint else self.middle(given)
        # DeepSpeed empties an input that it keeps in another form.
        self.kept_whole = given.is_mps and given.numel() == hidden.shape[0] * self.layers[0].out_features
        return nn.functional.cross_entropy(self.layers[5](hidden).float(), labels)


def checkpointing(case, function="checkpoint", **options):
    deepspeed.checkpointing.configure(ALL_RANKS, **options)
    model = training.make_model(lambda: Checkpointed(getattr(deepspeed.checkpointing, function)))
    with problem.engine_for(problem.config(case), model) as engine:
        engine.register_forward_pre_hook(lambda *_: deepspeed.checkpointing.reset())
        problem.assert_trains_as_plain(case, engine, share=(0, 1))
    assert model.runs == 2 * problem.STEPS * engine.gradient_accumulation_steps()
    assert model.kept_whole == (not options)


def dropout_is_replayed(case):
    """The CPU draws other masks, so the reference is the same engine with nothing recomputed."""
    deepspeed.checkpointing.configure(None)
    results = []
    for checkpoint in (deepspeed.checkpointing.checkpoint, None):
        torch.manual_seed(0)
        with problem.engine_for(problem.config(case), Checkpointed(checkpoint, dropout=0.5)) as engine:
            results.append((problem.train(engine), training.full_weights(engine)))
    training.assert_same_training(*results)
