"""Pipelines, experts and DiLoCo, with sub-groups."""

import functools
from unittest import mock

import pytest
import torch
from torch import nn

from ds_mps.diloco import averaging
from ds_mps.errors import ConfigError
from integration.matrix.runner import globals_restored
from tests.support import large_model, training
from tests.support.large_model import BF16, CLIP, STEPS, WIDTH, config

pytestmark = pytest.mark.slow


def loss_of(logits, labels):
    return nn.functional.cross_entropy(logits.float(), labels)


@globals_restored()
def train_pipeline(first_stage, limit=large_model.LIMIT, **changes):
    """Each stage has as many layers, but only `first_stage` of the first's have weights."""
    from deepspeed.pipe import PipelineModule

    model = training.make_model(large_model.Deep)
    layers = list(model.layers)
    layers[first_stage:first_stage] = [nn.Identity() for _ in range(len(layers) - 2 * first_stage)]
    pipeline = PipelineModule(layers, num_stages=2, loss_fn=loss_of, partition_method="uniform")
    with large_model.lowered_limit(limit):
        engine = training.make_engine(config(1, accumulation=1, **changes), pipeline)
        dtype = next(engine.parameters()).dtype
        batches = [(inputs.to(dtype), labels) for inputs, labels in map(training.global_batch, range(STEPS))]
        losses = [engine.train_batch(iter([batch])).item() for batch in batches]
        local = set(engine.parameters())
        weights = {name: p.detach().cpu().float() for name, p in model.named_parameters() if p in local}
        engine.destroy()
    return losses, weights


def test_pipeline_stages_that_need_different_numbers_of_buffers(ranks):
    (losses, first), (_, second) = ranks(2).run(train_pipeline, 4)
    expected = training.plain_training(STEPS, CLIP, model_class=large_model.Deep)
    training.assert_same_training((losses, first | second), expected)


def test_a_bf16_pipeline_gives_the_bits_of_one_buffer(ranks):
    changes = BF16 | {"data_types": {"grad_accum_dtype": "fp32"}, "gradient_clipping": 0.0}
    split, whole = (ranks(2).run(train_pipeline, 4, limit, **changes) for limit in (large_model.LIMIT, None))
    torch.testing.assert_close(split, whole, rtol=0, atol=0)


def start_a_lopsided_pipeline():
    with pytest.raises(ConfigError, match="one stage has only 2 tensors"):
        train_pipeline(1)


def test_a_stage_with_too_few_tensors_is_refused_on_every_rank(ranks):
    ranks(2).run(start_a_lopsided_pipeline)


class Experts(nn.Module):
    def __init__(self):
        from deepspeed.moe.layer import MoE

        super().__init__()
        expert = nn.Sequential(*(large_model.Residual(WIDTH, WIDTH) for _ in range(3)))
        exact = {"drop_tokens": False, "use_rts": False, "min_capacity": 0}
        self.first, self.last = nn.Linear(training.FEATURES, WIDTH), nn.Linear(WIDTH, training.CLASSES)
        self.moe = MoE(WIDTH, expert, 4, ep_size=2, **exact)

    def forward(self, inputs, labels):
        return loss_of(self.last(self.moe(self.first(inputs))[0]), labels)


@globals_restored()
def train_experts(limit, folder):
    """Saves halfway under the real limit, and resumes from that under a lowered one."""
    with large_model.lowered_limit(limit):
        engine = training.make_engine(config(2, gradient_clipping=0.1), training.make_model(Experts))
        if limit:
            engine.load_checkpoint(str(folder))
        else:
            training.train_steps(engine, range(2))
            engine.save_checkpoint(str(folder))
        result = training.train_steps(engine, range(2, STEPS)), training.full_weights(engine)
        engine.destroy()
    return result


def test_expert_groups_are_split_and_resumed(ranks, tmp_path):
    whole, split = (ranks(2).run(train_experts, limit, tmp_path) for limit in (None, large_model.LIMIT))
    for pair in zip(split, whole, strict=True):
        training.assert_same_training(*pair)


def with_small_outer_buckets(function, *args, **kwargs):
    """DiLoCo's own buckets are far below the real limit, but above the lowered one."""
    with mock.patch.object(averaging, "BUCKET", 5000):
        return function(*args, **kwargs)


@pytest.mark.parametrize("stage", [0, 2])
def test_diloco_trains_and_resumes_as_with_one_buffer(ranks, tmp_path, stage):
    diloco = {"ds_mps": {"diloco": {"every": 3, "wire": "fp32"}}}
    settings = config(stage, gradient_clipping=0.0, **BF16, **diloco)
    run = functools.partial(ranks(2).run, with_small_outer_buckets)
    whole = run(large_model.save_halfway, settings, tmp_path / "whole", limit=None)
    split = run(large_model.save_halfway, settings, tmp_path / "split")
    resumed = run(large_model.resume, settings, tmp_path / "split")
    torch.testing.assert_close([split, resumed], [whole, whole], rtol=0, atol=0)
