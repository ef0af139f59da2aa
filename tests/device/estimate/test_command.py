import json

import pytest
import safetensors.torch
import torch

from ds_mps.cli import main
from ds_mps.doctor import remote_checks
from ds_mps.errors import ConfigError
from ds_mps.estimate.models import size_of

GIB = 2**30


@pytest.fixture
def estimate(capsys):
    def run(*args, code=0):
        try:
            assert main(["estimate", *map(str, args)]) == code
        except SystemExit as refusal:
            assert refusal.code == code
        return "".join(capsys.readouterr())

    return run


def row(output, name):
    """The numbers and verdicts of the first row with that name: fp32, then bf16."""
    return (
        next(line for line in output.splitlines() if line.startswith(f"{name}  ")).removeprefix(name).split()
    )


@pytest.mark.parametrize(
    "text", ["7B", "7b", " 7 B", "7000M", "7e9", "7_000_000_000", "7,000,000,000", "0.007T"]
)
def test_counts_as_people_write_them(text):
    assert size_of(text).parameters == 7 * 10**9


@pytest.mark.parametrize("text", ["", "0", "7", "-7B", "1,5B", "./no/such/folder", "two words"])
def test_what_is_no_model_is_refused(text):
    with pytest.raises(ConfigError, match="7B"):
        size_of(text)


def test_folder_with_only_a_config_gives_the_counts_of_the_real_model_and_its_lora(tmp_path):
    import peft
    import transformers

    shape = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=99, tie_word_embeddings=True, **shape)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(tmp_path)
    parameters = model.num_parameters()
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    expected = (parameters, 99 * 32, adapted.get_nb_trainable_parameters()[0] // 4, False)
    weights = (tmp_path / "model.safetensors").rename(tmp_path / "hidden")
    assert size_of(str(tmp_path)) == expected

    (tmp_path / "config.json").write_text('{"model_type": "invented"}')
    with pytest.raises(ConfigError, match="Cannot read the model"):
        size_of(str(tmp_path))
    weights.rename(tmp_path / "model.safetensors")
    assert size_of(str(tmp_path)) == expected


def test_damaged_weights_are_named(tmp_path):
    whole = safetensors.torch.save({"weight": torch.zeros(3, 3)})
    (tmp_path / "model.safetensors").write_bytes(whole[:20])
    with pytest.raises(ConfigError, match="not a whole safetensors file"):
        size_of(str(tmp_path))


def test_table_shows_the_textbook_bytes_and_cpu_offload_frees_nothing(estimate):
    output = estimate(GIB, "--macs", 4, "--memory", "8GiB")
    # Of 16 bytes a parameter in bf16, stage 2 divides 14 among the Macs and stage 3 divides all.
    states = [row(output, f"ZeRO-{stage}")[3] for stage in (0, 2, 3)]
    assert states == ["16.0", "5.5", "4.0"]
    assert float(row(output, "ZeRO-3, optimizer on CPU")[3]) >= 4
    assert [row(output, f"ZeRO-{stage}")[5] for stage in (0, 2, 3)] == ["no", "tight", "fits"]


def test_default_budget_is_the_devices(estimate):
    assert f"a budget of {torch.mps.recommended_max_memory() / GIB:.1f} GiB" in estimate("1B")


def test_mac_with_least_memory_for_each_rank_decides(estimate, tmp_path, monkeypatch):
    monkeypatch.setattr(remote_checks, "memory_budgets", lambda hosts, access: [16 * GIB, 24 * GIB])
    (tmp_path / "hosts").write_text("small slots=1\nbig slots=3\n")
    output = estimate(GIB, "--hostfile", tmp_path / "hosts")
    assert "2 Macs (4 ranks)" in output
    assert "a budget of 24.0 GiB" in output
    assert row(output, "ZeRO-3")[3] == "12.0"


@pytest.mark.parametrize(
    ("options", "stage", "offloads"),
    [
        (["--memory", "64GiB"], 0, []),
        (["--memory", "16GiB"], 1, []),
        (["--memory", "7GiB"], 3, []),
        (["--memory", "7GiB", "--lora", 8], 0, []),
        (["--memory", "4GiB"], 3, ["offload_optimizer"]),
        (["--memory", "0.7GiB", "--lora", 8], 3, ["offload_optimizer", "offload_param"]),
    ],
)
def test_written_config_is_the_simplest_that_fits(estimate, tmp_path, options, stage, offloads):
    estimate("1B", "--macs", 4, *options, "--write", tmp_path / "ds.json", "--ssd-folder", "/Volumes/My SSD")
    config = json.loads((tmp_path / "ds.json").read_text())
    zero = config["zero_optimization"]
    assert (zero["stage"], config["bf16"]) == (stage, {"enabled": True})
    paths = {key: value["nvme_path"] for key, value in zero.items() if key.startswith("offload")}
    assert paths == dict.fromkeys(offloads, "/Volumes/My SSD")


def test_diloco_keeps_a_whole_replica_and_its_outer_state_on_each_mac(estimate, tmp_path):
    output = estimate(
        GIB, "--macs", 4, "--memory", "64GiB", "--diloco", "int8", "--write", tmp_path / "ds.json"
    )
    assert row(output, "ZeRO-2")[3] == "28.0"
    assert "ZeRO-3" not in output
    assert json.loads((tmp_path / "ds.json").read_text())["ds_mps"]["diloco"]["wire"] == "int8"


def test_auto_config_takes_trainers_values(estimate, tmp_path):
    from transformers import TrainingArguments
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig, unset_hf_deepspeed_config

    estimate("1B", "--memory", "64GiB", "--dtype", "fp32", "--auto", "--write", tmp_path / "ds.json")
    arguments = TrainingArguments(tmp_path, gradient_accumulation_steps=3, max_grad_norm=0.5, use_cpu=True)
    try:
        config = HfTrainerDeepSpeedConfig(str(tmp_path / "ds.json"))
        config.trainer_config_process(arguments)
    finally:
        unset_hf_deepspeed_config()
        type(arguments.distributed_state)._reset_state()
    assert config.mismatches == []
    assert (config.config["gradient_accumulation_steps"], config.config["gradient_clipping"]) == (3, 0.5)


def test_nothing_is_written_when_nothing_fits_or_the_file_exists(estimate, tmp_path):
    path = tmp_path / "ds.json"
    assert "such Macs" in estimate("70B", "--memory", "16GiB", "--write", path, code=1)
    assert not path.exists()
    path.write_text("mine")
    assert "exists already" in estimate("1B", "--write", path, code=1)
    assert path.read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (["--macs", "0"], 2, "from 1 up"),
        (["--memory", "16"], 2, "with its unit"),
        (["--macs", "2", "--hosts", "a,b"], 1, "Give one of them"),
        (["--write", "/no/such/folder/ds.json"], 1, "Cannot write"),
    ],
)
def test_bad_options(estimate, options, code, message):
    assert message in estimate("10M", *options, code=code)
