import contextlib
from unittest import mock

import pytest
import torch

from ds_mps import log
from ds_mps.estimate.footprint import model_states
from ds_mps.estimate.models import ModelSize
from ds_mps.estimate.plans import PLAIN, Candidate
from ds_mps.estimate.warning import warn_if_too_big_for_torch
from ds_mps.estimate.workload import Workload
from tests.support import tiny, training
from tests.support.huggingface import fresh_accelerate

pytestmark = pytest.mark.device

MIB = 2**20


@contextlib.contextmanager
def memory_warnings(budget_of_mac):
    warnings = []
    with (
        mock.patch("torch.mps.recommended_max_memory", return_value=int(budget_of_mac)),
        mock.patch.object(log, "_said", set()),
        mock.patch.object(log.logger, "warning") as warning,
    ):
        yield warnings
    warnings += [call.args[0] for call in warning.call_args_list if "model states" in call.args[0]]


def initialize(stage, budget_of_mac, sharded_init=False, optimizer=None):
    """Returns the warnings for a model of 2**18 parameters: one byte for each makes 0.25 MiB."""
    import deepspeed

    config = training.deepspeed_config(stage)
    with deepspeed.zero.Init(config_dict_or_path=config, enabled=sharded_init):
        model = torch.nn.Linear(512, 512, bias=False)
    options = {}
    if optimizer:
        del config["optimizer"]
        options["optimizer"] = optimizer(model.parameters(), lr=0.1)
    with memory_warnings(budget_of_mac) as warnings:
        training.make_engine(config, model, **options).destroy()
    return warnings


@pytest.mark.needs_patches("deepspeed-memory-warning")
@pytest.mark.parametrize(
    ("options", "needed", "shortfall"),
    [({"stage": 0}, "4.0", "2.5"), ({"stage": 3, "sharded_init": True}, "2.0", "0.5")],
)
def test_initialize_names_the_shortfall(ranks, options, needed, shortfall):
    for (warning,) in ranks(2).run(initialize, budget_of_mac=3 * MIB, **options):
        assert f"need {needed} MiB" in warning
        assert f"{shortfall} MiB more than its budget of 1.5 MiB" in warning


def test_no_warning_when_sharding_or_a_lean_optimizer_makes_it_fit(ranks):
    assert ranks(2).run(initialize, 3, 5 * MIB) == [[], []]
    assert ranks(2).run(initialize, 0, 5 * MIB, optimizer=torch.optim.SGD) == [[], []]


def test_buckets_count(ranks):
    """The states alone take 2 MiB of the 2.04, and the bucket a thirty-second of it."""
    for (warning,) in ranks(2).run(initialize, 3, 2 * 2.04 * MIB):
        assert "need 2.1 MiB" in warning


def prepare(budget_of_mac, dtype=torch.float32, frozen=False):
    from accelerate import Accelerator

    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False, dtype=dtype) for _ in range(2)))
    model[0].requires_grad_(not frozen)
    with fresh_accelerate(), memory_warnings(budget_of_mac) as warnings:
        accelerator = Accelerator()
        accelerator.prepare(model)
        accelerator.prepare(torch.optim.AdamW(model.parameters()))
    return warnings


@pytest.mark.needs_patches("accelerate-memory-warning")
@pytest.mark.parametrize(
    ("world", "options", "expected"),
    [
        (1, {}, "need 8.0 MiB on this rank without sharding"),
        (1, {"dtype": torch.bfloat16, "frozen": True}, "need 2.5 MiB"),
        (2, {}, "need 10.0 MiB on this rank with DDP"),
    ],
)
def test_accelerate_warns_without_deepspeed(ranks, world, options, expected):
    for (warning,) in ranks(world).run(prepare, 2 * MIB, **options):
        assert expected in warning


def test_8bit_state_counts_as_in_the_estimate():
    class AdamW8bit(torch.optim.AdamW):
        pass

    model = torch.nn.Linear(1024, 1024, bias=False)
    with memory_warnings(MIB) as warnings:
        warn_if_too_big_for_torch([model], [AdamW8bit(model.parameters())])
    # A weight and a gradient of 4 bytes, and two numbers of one byte with a scale for each 256.
    assert "need 10.0 MiB" in warnings[0]
    size = ModelSize(MIB, MIB, 0, MIB, embeddings=0)
    plan = Candidate(size, PLAIN, Workload("fp32", optimizer="adamw_8bit"), 1, MIB)
    assert model_states(plan.setup) == MIB * (8 + 2 * (1 + 4 / 256))


def test_accelerate_is_silent_when_it_fits(ranks):
    assert ranks(1).run(prepare, 8 * MIB) == [[]]


def prepare_after_reset():
    from accelerate import Accelerator

    with fresh_accelerate():
        accelerator = Accelerator()
    with pytest.raises(AttributeError, match="_reset_state"):
        accelerator.prepare(torch.nn.Linear(2, 2))
    return prepare(2 * MIB)


def test_accelerates_error_for_a_reset_state_leaves_the_warning_on(ranks):
    [(warning,)] = ranks(1).run(prepare_after_reset)
    assert "need 8.0 MiB" in warning


def train_with_trainer(folder, strategy):
    from transformers import Trainer, TrainingArguments

    with fresh_accelerate(), memory_warnings(1000) as warnings:
        arguments = TrainingArguments(**tiny.arguments(folder, strategy, max_steps=1))
        Trainer(tiny.make_model(), arguments, train_dataset=tiny.samples()).train()
    return warnings


@pytest.mark.parametrize(
    ("strategy", "world", "how"),
    [
        ("plain", 1, "without sharding"),
        pytest.param("zero2", 1, "with ZeRO stage 2", marks=pytest.mark.slow),
        pytest.param("fsdp2", 2, "with FSDP", marks=[pytest.mark.slow, pytest.mark.fsdp2]),
    ],
)
def test_trainer_warns_once(ranks, tmp_path, strategy, world, how):
    for (warning,) in ranks(world).run(train_with_trainer, tmp_path, strategy):
        assert how in warning
