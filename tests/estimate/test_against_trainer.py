"""The traced estimate against the device's peak in a real run of Trainer."""

import pytest

from ds_mps.estimate.workload import Workload
from ds_mps.ops.attention.tiled import TILE_BYTES
from tests.support import traced_jobs

pytestmark = [pytest.mark.device, pytest.mark.emulator]  # A Mac's allocator rounds sizes up.
METHODS = {"full": {}, "lora": {"lora_rank": 8}, "qlora": {"lora_rank": 8, "quantize": "nf4"}}


def assert_within_a_tenth(folder, config, job):
    traced_jobs.save_model(folder, config)
    estimated, measured = traced_jobs.estimated_peak(folder, job), traced_jobs.measured_peak(folder, job)
    print(f"estimate/measured: {estimated / measured:.3f} of {measured / 2**20:.1f} MiB")
    assert estimated == pytest.approx(measured, rel=0.1)


LONG = {
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "vocab_size": 2**14,
    "max_position_embeddings": 2048,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "method", "changes"),
    [
        ("qwen3", "qlora", {}),
        ("gpt2", "lora", {}),
        ("gemma3_text", "full", {"layer_types": ["sliding_attention", "full_attention"]}),
    ],
)
def test_long_enough_for_tiled_attention_and_the_chunked_loss(tmp_path, architecture, method, changes):
    config = traced_jobs.config_of(architecture, **LONG, **changes)
    assert_within_a_tenth(tmp_path, config, Workload("fp32", tokens=2048, **METHODS[method]))


@pytest.mark.slow
def test_with_sliding_windows_alone_it_is_high_by_at_most_two_tiles(tmp_path):
    """A traced mask has no values, so its tiles have every key."""
    config = traced_jobs.config_of("gemma3_text", **LONG, layer_types=["sliding_attention"] * 2)
    traced_jobs.save_model(tmp_path, config)
    job = Workload("fp32", tokens=2048)
    excess = traced_jobs.estimated_peak(tmp_path, job) - traced_jobs.measured_peak(tmp_path, job)
    assert 0 <= excess <= 2 * TILE_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_trl(tmp_path, method):
    job = Workload(tokens=128, batch=2, trl=True, **METHODS[method])
    assert_within_a_tenth(tmp_path, traced_jobs.config_of("qwen3", vocab_size=4000), job)


def quick_if(quick, *values):
    return pytest.param(*values, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize(
    ("architecture", "method"),
    [
        quick_if(row == column, architecture, method)
        for row, architecture in enumerate(reversed(traced_jobs.ARCHITECTURES))
        for column, method in enumerate(METHODS)
    ],
)
def test_architectures_and_methods(tmp_path, architecture, method):
    job = Workload(tokens=128, batch=2, **METHODS[method])
    assert_within_a_tenth(tmp_path, traced_jobs.config_of(architecture), job)


@pytest.mark.parametrize(
    "options",
    [
        quick_if(True, {"checkpointing": False, "lora_rank": 8}),
        quick_if(False, {"checkpointing": False, "dtype": "fp32"}),
        quick_if(False, {"checkpointing": False, **METHODS["qlora"]}),
        quick_if(False, {"accumulation": 2}),
        quick_if(False, {"optimizer": "adamw_8bit"}),
        quick_if(False, {"optimizer": "adamw_8bit", "tokens": 8}),
        quick_if(False, {"optimizer": "sgd"}),
    ],
    ids=str,
)
def test_other_options(tmp_path, options):
    job = Workload(**{"tokens": 128, "batch": 2} | options)
    assert_within_a_tenth(tmp_path, traced_jobs.config_of("qwen3"), job)
