"""Each device optimizer, named in a DeepSpeed config, against its textbook update in plain PyTorch."""

import functools
import os

import pytest
import torch
import torch._inductor.config

from ds_mps.kernels.shader import Shader
from tests.support import offload as offload
from tests.support import textbook
from tests.support.training import (
    assert_same_training,
    deepspeed_config,
    deepspeed_training,
    full_weights,
    make_engine,
    plain_training,
    train_steps,
)

STEPS = 20
LION = {"lr": 3e-3, "betas": (0.9, 0.99), "weight_decay": 0.05}
ADAM = {**LION, "eps": 1e-4}
OPTIMIZERS = {
    "AdamW": ("AdamW", textbook.adam, ADAM),
    "Adam-L2-uncorrected": ("Adam", textbook.adam, {**ADAM, "adam_w_mode": False, "bias_correction": False}),
    "Lion": ("Lion", textbook.lion, LION),
    "Lamb": ("Lamb", textbook.lamb, ADAM),
    "Adagrad": ("Adagrad", textbook.adagrad, {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.05}),
    "Muon": ("Muon", textbook.muon, {**ADAM, "momentum": 0.9}),
}
UNTESTED = {"zero_allow_untested_optimizer": True}
CPU_OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


@functools.cache
def expected(name):
    _, formula, options = OPTIMIZERS[name]
    return plain_training(STEPS, make_optimizer=lambda params: textbook.Optimizer(params, formula, options))


def config(name, stage, **changes):
    kind, _, options = OPTIMIZERS[name]
    optimizer = {"type": kind, "params": options}
    return deepspeed_config(stage, accumulation=1, optimizer=optimizer, gradient_clipping=0, **changes)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("AdamW", 1),
        ("Adam-L2-uncorrected", 0),
        ("Adam-L2-uncorrected", 2),
        ("Lion", 0),
        ("Lion", 2),
        ("Lion", 3),
        ("Lamb", 0),  # ZeRO's flat partitions would change its per-layer ratio.
        ("Adagrad", 0),
        ("Adagrad", 2),
        ("Adagrad", 3),
    ],
)
def test_follows_the_textbook(ranks, name, stage, world):
    for result in ranks(world).run(deepspeed_training, config(name, stage), STEPS):
        assert_same_training(result, expected(name))
    assert "failed its check" not in ranks(world).last_output


def train_with_inductor_broken(settings):
    with torch._inductor.config.patch(_raise_error_for_testing=True):
        return offload.train(settings, STEPS)


@pytest.mark.needs_patches("muon-uncompiled")
@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(("stage", "zero"), [(0, {}), (2, {}), (3, {}), (2, CPU_OFFLOAD)], ids=str)
def test_muon_follows_the_textbook_with_inductor_broken(ranks, stage, zero, world):
    settings = config("Muon", stage, zero={"reduce_scatter": False, **zero})
    for result in ranks(world).run(train_with_inductor_broken, settings):
        # DeepSpeed orthogonalises in fp16, which puts about 1% of error into each step of at most 3e-3.
        assert_same_training(result, expected("Muon"), tolerance=1e-3)


def test_lamb_under_zero_gives_the_same_with_and_without_offload(ranks):
    on_device, on_host = (
        ranks(2).run(offload.train, config("Lamb", 2, zero=zero, **UNTESTED), STEPS)[0]
        for zero in ({}, CPU_OFFLOAD)
    )
    assert on_device[0][-1] < on_device[0][0]
    assert_same_training(on_host, on_device)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(("name", "stage"), [("Lion", 0), ("Lion", 3), ("Lamb", 0)])
def test_mixed_precision(ranks, name, stage, precision):
    options = {"enabled": True, "initial_scale_power": 8} if precision == "fp16" else {"enabled": True}
    for losses, _ in ranks(2).run(deepspeed_training, config(name, stage, **{precision: options}), STEPS):
        # Two bf16 roundings of a loss near 1; in Lion, rounding also flips the sign of the smallest updates.
        assert losses == pytest.approx(expected(name)[0], abs=0.016)


def resume_on_the_other_path(settings, folder):
    """Ten steps as the environment says, then ten more from a checkpoint with the opposite setting."""
    losses, used_metal = [], []
    for steps in (range(10), range(10, STEPS)):
        engine = make_engine(settings)
        if steps.start:
            engine.load_checkpoint(folder)
        launches = Shader.launches
        losses += train_steps(engine, steps)
        used_metal.append(Shader.launches > launches)
        engine.save_checkpoint(folder)
        weights = full_weights(engine)
        engine.destroy()
        os.environ["DS_MPS_METAL"] = "0" if os.environ["DS_MPS_METAL"] == "1" else "1"
    return (losses, weights), used_metal


@pytest.mark.parametrize("metal_first", [True, False])
@pytest.mark.parametrize(("name", "stage"), [("Lion", 2), ("Lamb", 0)])
def test_a_checkpoint_moves_between_kernel_and_reference(ranks, tmp_path, name, stage, metal_first):
    env = {"DS_MPS_METAL": str(int(metal_first))}
    for result, used_metal in ranks(2).run(
        resume_on_the_other_path, config(name, stage), str(tmp_path), env=env
    ):
        assert used_metal == [metal_first, not metal_first]
        assert_same_training(result, expected(name))
