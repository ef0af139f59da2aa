import re

import pytest
from safetensors.torch import load_file

from integration.huggingface.launching import CONFIGS, launch
from tests.support.processes import ROOT

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("config", "precision"),
    [
        ("one-mac", "no"),
        pytest.param("data-parallel", "fp16", marks=slow),
        pytest.param("zero3", "bf16", marks=slow),
        pytest.param("fsdp2", "bf16", marks=[slow, pytest.mark.fsdp2]),
    ],
)
def test_accelerate_loop_learns(tmp_path, config, precision):
    flags = [f"--config_file={CONFIGS / config}.yaml", f"--mixed_precision={precision}"]
    output = launch(tmp_path, *flags, ROOT / "examples/accelerate_loop.py").stdout
    assert float(re.search(r"epoch 5: accuracy (\S+)", output)[1]) > 0.9  # Guessing gives a third.


@slow
@pytest.mark.parametrize("config", ["one-mac", "zero3"])
def test_lora_improves_a_pretrained_model(tmp_path, config):
    script = [ROOT / "examples/trainer_lora.py", "--steps=6", "--length=32", "--batch-size=2"]
    output = launch(tmp_path, f"--config_file={CONFIGS / config}.yaml", *script, env={"HF_HOME": None}).stdout
    line = re.search(r"held-out loss: (\S+) pretrained, (\S+) with", output)
    print(line[0])
    assert float(line[2]) < float(line[1])
    adapter = load_file(tmp_path / "lora-output/adapter_model.safetensors")
    assert adapter and all(weight.abs().sum() > 0 for weight in adapter.values())
