"""Trainer, PEFT and TRL on ranks that the `deepspeed` launcher started."""

import pytest
import torch
from safetensors.torch import load_file

from integration.huggingface import resume
from integration.huggingface.launching import launch
from tests.support import tiny
from tests.support.huggingface import fresh_accelerate

slow = pytest.mark.slow
SLOW_FSDP2 = pytest.param("fsdp2", marks=[slow, pytest.mark.fsdp2])
EVALUATION_SAMPLES = 7  # Two ranks pad it.
# fp32 and SGD: only the order of sums differs, by about 1e-7 a step.
CLOSE = {"rtol": 0, "atol": 1e-5}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The starting points, as folders for `from_pretrained`."""
    from peft import get_peft_model

    folder = tmp_path_factory.mktemp("models")
    tiny.make_model().save_pretrained(folder / "base")
    tiny.make_model(dropout=0.3).save_pretrained(folder / "dropout")
    get_peft_model(tiny.load(folder / "base"), tiny.lora_config()).save_pretrained(folder / "adapter")
    return folder


def load_with_adapter(base, adapter):
    from peft import PeftModel

    return PeftModel.from_pretrained(tiny.load(base), adapter, is_trainable=True)


@fresh_accelerate()
def train(base, output, strategy, adapter=None, **changes):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(**tiny.arguments(output, strategy, **changes))
    trainer = Trainer(
        load_with_adapter(base, adapter) if adapter else tiny.load(base),
        arguments,
        train_dataset=tiny.samples(),
    )
    metrics = trainer.train().metrics
    trainer.log_metrics("train", metrics)
    trainer.save_model()
    return metrics, trainer.predict(tiny.samples(EVALUATION_SAMPLES)).predictions


def check_training(results, trained, expected):
    torch.testing.assert_close(trained.state_dict(), expected.state_dict(), **CLOSE)
    logits = expected(input_ids=tiny.tokens(EVALUATION_SAMPLES)).logits
    for _, predictions in results:
        torch.testing.assert_close(torch.tensor(predictions), logits, **CLOSE)


@pytest.mark.parametrize("size", [pytest.param(1, marks=slow), 2])
@pytest.mark.parametrize(
    "strategy", ["plain", "zero2", "zero3", pytest.param("fsdp2", marks=pytest.mark.fsdp2)]
)
def test_trains_evaluates_and_saves_like_plain_pytorch(ranks, saved, tmp_path, strategy, size):
    results = ranks(size).run(train, saved / "base", tmp_path, strategy)
    check_training(results, tiny.load(tmp_path), tiny.plain_training(tiny.load(saved / "base")))


@pytest.mark.parametrize("strategy", ["plain", "zero3"])
def test_lora_matches_plain_pytorch(ranks, saved, tmp_path, strategy):
    base, adapter = saved / "base", saved / "adapter"
    results = ranks(2).run(train, base, tmp_path, strategy, adapter, gradient_checkpointing=True)
    check_training(
        results, load_with_adapter(base, tmp_path), tiny.plain_training(load_with_adapter(base, adapter))
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "strategy", ["plain", *(pytest.param(name, marks=slow) for name in ("zero2", "zero3")), SLOW_FSDP2]
)
def test_mixed_precision_follows_fp32(ranks, saved, tmp_path, strategy, precision):
    changes = {precision: True}
    if strategy.startswith("zero") and precision == "fp16":  # The default scale would skip the first steps.
        changes["deepspeed"] = tiny.deepspeed_config(int(strategy[-1])) | {
            "fp16": {"enabled": True, "loss_scale": 128}
        }
    ranks(2).run(train, saved / "base", tmp_path, strategy, **changes)
    start, expected, actual = (
        torch.nn.utils.parameters_to_vector(model.float().parameters())
        for model in (
            tiny.load(saved / "base"),
            tiny.plain_training(tiny.load(saved / "base")),
            tiny.load(tmp_path),
        )
    )
    # bf16 keeps 8 bits, and DeepSpeed saves weights near 1 in it. fp32 would be within 1e-6, and
    # unshared gradients off by about half.
    assert 1e-5 < (actual - expected).norm() / (expected - start).norm() < 0.1


@pytest.mark.parametrize("strategy", ["plain", pytest.param("zero3", marks=slow)])
def test_gradient_checkpointing_changes_nothing_under_dropout(ranks, saved, tmp_path, strategy):
    for name, on in [("without", False), ("with", True)]:
        ranks(2).run(train, saved / "dropout", tmp_path / name, strategy, gradient_checkpointing=on)
    assert_same_weights(tmp_path / "with", tmp_path / "without")


@pytest.mark.needs_patches("trainer-peak-memory")
def test_memory_metrics_are_numbers(ranks, saved, tmp_path):
    for metrics, _ in ranks(2).run(train_after_a_spike, saved / "base", tmp_path):
        assert 0 < metrics["train_mem_gpu_peaked_delta"] < SPIKE_BYTES // 2


SPIKE_BYTES = 64 * 2**20


def train_after_a_spike(base, output):
    torch.empty(SPIKE_BYTES, dtype=torch.uint8, device="mps")
    return train(base, output, "plain", skip_memory_metrics=False, max_steps=1)


def assert_same_weights(first, second):
    weights = [load_file(folder / "model.safetensors") for folder in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("strategy", ["plain", "zero2", "zero3", SLOW_FSDP2])
def test_resuming_is_bit_exact(ranks, saved, tmp_path, strategy):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    ranks(2).run(resume.train, strategy, saved / "dropout", whole)
    ranks(2).run(resume.train, strategy, saved / "dropout", resumed, whole / "checkpoint-3")
    assert_same_weights(resumed, whole)


@slow
@pytest.mark.parametrize(("strategy", "size"), [("plain", 1), ("plain", 2), ("zero2", 1), ("zero3", 2)])
def test_resuming_in_a_new_process_is_bit_exact(saved, tmp_path, strategy, size):
    command = [f"--num_processes={size}", resume.__file__, strategy, saved / "dropout"]
    launch(tmp_path, *command, "whole")
    launch(tmp_path, *command, "resumed", "whole/checkpoint-3")
    assert_same_weights(tmp_path / "resumed", tmp_path / "whole")


@fresh_accelerate()
def train_with_trl(base, output, strategy):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    arguments = SFTConfig(**tiny.arguments(output, strategy, bf16=False, max_length=tiny.LENGTH))
    data = Dataset.from_list([{key: row.tolist() for key, row in each.items()} for each in tiny.samples()])
    trainer = SFTTrainer(str(base), arguments, train_dataset=data, processing_class=tiny.make_tokenizer())
    trainer.train()
    trainer.save_model()


@pytest.mark.parametrize("strategy", ["plain", pytest.param("zero3", marks=slow)])
def test_sft_trainer_matches_plain_pytorch(ranks, saved, tmp_path, strategy):
    ranks(2).run(train_with_trl, saved / "base", tmp_path, strategy)
    expected = tiny.plain_training(tiny.load(saved / "base"))
    torch.testing.assert_close(tiny.load(tmp_path).state_dict(), expected.state_dict(), **CLOSE)
