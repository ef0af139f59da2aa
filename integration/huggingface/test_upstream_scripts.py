"""Accelerate's own checks of a setup, unchanged."""

from pathlib import Path

import accelerate
import pytest

from integration.huggingface.launching import CONFIGS, launch
from tests.support import tiny
from tests.support.processes import free_port, python, run

SCRIPTS = Path(accelerate.__file__).parent / "test_utils" / "scripts"
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("config", ["one-mac", "data-parallel", "zero2"])
def test_accelerate_test(tmp_path, config):
    text = (CONFIGS / f"{config}.yaml").read_text()
    (tmp_path / "config.yaml").write_text(f"{text}main_process_port: {free_port()}\n")
    assert (
        "Test is a success!" in run(["accelerate", "test", "--config_file=config.yaml"], cwd=tmp_path).stdout
    )


@pytest.mark.parametrize(
    ("script", "ranks"),
    [
        ("test_cli", 1),
        ("test_ops", 1),
        ("test_ops", 2),
        ("test_sync", 1),
        ("test_sync", 2),
        ("test_distributed_data_loop", 2),
        ("test_ddp_comm_hook", 2),
        ("test_merge_weights", 2),
    ],
)
def test_shipped_script(tmp_path, script, ranks):
    """The scripts assert for themselves, and `launch` fails unless they exit with 0."""
    if script == "test_distributed_data_loop":
        pytest.importorskip("torchdata")
    output = launch(tmp_path, f"--num_processes={ranks}", SCRIPTS / f"{script}.py").stdout
    assert script == "test_cli" or f"), {ranks} rank" in output


# The next two name a model on the Hub. A folder of that name comes first, and saves the download.
def test_zero3_integration_script(tmp_path):
    tiny.make_model().save_pretrained(tmp_path / "sshleifer/tiny-gpt2")
    script = SCRIPTS / "external_deps/test_zero3_integration.py"
    assert "2 ranks, zero-copy" in launch(tmp_path, "--num_processes=2", script).stdout


def test_sequence_parallel_script(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    folder = tmp_path / "hf-internal-testing/tiny-random-LlamaForCausalLM"
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes)).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    script = SCRIPTS / "external_deps/test_ds_alst_ulysses_sp.py"
    flags = ["--num_processes=2", "--use_deepspeed", "--zero_stage=3", "--mixed_precision=bf16"]
    assert "2 ranks, zero-copy" in launch(tmp_path, *flags, script).stdout


@pytest.mark.parametrize("opens_gpu", [False, True])
def test_notebook_launcher_forks_only_before_the_gpu_is_open(opens_gpu):
    """In place of test_notebook.py, whose imports open the GPU before it forks."""
    code = f"""
import torch
from accelerate import Accelerator, notebook_launcher

def count():
    accelerator = Accelerator()
    accelerator.print("ranks:", accelerator.reduce(torch.ones(1, device=accelerator.device)).item())

if {opens_gpu}:
    torch.backends.mps.is_available()
notebook_launcher(count, num_processes=2, use_port="{free_port()}")
"""
    assert ("This rank was forked" if opens_gpu else "ranks: 2.0") in python(code, check=not opens_gpu).stdout
