"""DiLoCo under Trainer, PEFT and Accelerate, with scripts that know nothing of it."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from ds_mps import DiLoCo
from integration.diloco.simulation import EVERY, STEPS, assert_close, config, mean_of, simulate, weights
from tests.support import tiny, training
from tests.support.huggingface import fresh_accelerate

OPTIONS = {"every": 4, "outer_lr": 1, "outer_momentum": 0}
PERIODIC = {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "steps", "eval_steps": 3}


def make_model(lora):
    from peft import get_peft_model

    return get_peft_model(tiny.make_model(), tiny.lora_config()) if lora else tiny.make_model()


def averaged_now_and_then(steps, lora=False):
    """With OPTIONS an outer step is the mean. Trainer deals the ranks two samples at a time."""
    models = [make_model(lora) for _ in range(2)]
    for step, batch in enumerate(tiny.tokens().split(tiny.GLOBAL_BATCH)[:steps], 1):
        for rank, model in enumerate(models):
            own = torch.cat(batch.split(2)[rank::2])
            model.zero_grad()
            model(input_ids=own, labels=own).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), tiny.CLIP)
            torch.optim.SGD(model.parameters(), tiny.LEARNING_RATE).step()
        if step % OPTIONS["every"] == 0 or step == steps:
            mean = mean_of([weights(model) for model in models])
            for model in models:
                model.load_state_dict(mean, strict=False)
    return models[0].eval()


@fresh_accelerate()
def train(output, resume=None, lora=False, **changes):
    from transformers import Trainer, TrainingArguments

    settings = tiny.deepspeed_config(2) | {"ds_mps": {"diloco": OPTIONS}}
    arguments = TrainingArguments(**tiny.arguments(output, "zero2", deepspeed=settings, **changes))
    trainer = Trainer(make_model(lora), arguments, train_dataset=tiny.samples(), eval_dataset=tiny.samples(4))
    trainer.train(resume)
    if dist.get_rank() == 0:
        trainer.save_model()
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    return weights(trainer.model), losses


@pytest.mark.needs_patches("diloco-trainer")
def test_trainer_evaluates_saves_and_ends_with_the_merged_model_and_resumes_exactly(ranks, tmp_path):
    (final, losses), (other, _) = ranks(2).run(train, tmp_path, **PERIODIC)
    assert "own weights" not in ranks(2).last_output
    midway = averaged_now_and_then(3)
    assert_close(final, other, 0)
    assert_close(final, weights(averaged_now_and_then(tiny.STEPS)))
    assert_close(weights(tiny.load(tmp_path)), final, 0)
    assert_close(weights(tiny.load(tmp_path / "checkpoint-3")), weights(midway))
    assert losses[0] == pytest.approx(midway(tiny.tokens(4), labels=tiny.tokens(4)).loss.item(), abs=1e-5)
    for resumed, _ in ranks(2).run(train, tmp_path / "again", str(tmp_path / "checkpoint-3")):
        assert_close(resumed, final, 0)


def test_the_best_model_of_a_lora_run_is_loaded_merged(ranks, tmp_path):
    for final, losses in ranks(2).run(train, tmp_path, lora=True, load_best_model_at_end=True, **PERIODIC):
        best_step = 3 * (1 + losses.index(min(losses)))
        assert_close(final, weights(averaged_now_and_then(best_step, lora=True)))
    (states,) = tmp_path.glob("checkpoint-3/*/mp_rank_00_model_states.pt")
    assert not any("mlp" in name for name in torch.load(states, "cpu", weights_only=False)["module"])


def save_pretrained_between_outer_steps(folder, lora):
    model = make_model(lora).to("mps")
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    batch = tiny.tokens().chunk(2)[dist.get_rank()].to("mps")
    with DiLoCo(model, optimizer):
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        model.save_pretrained(folder / "inside", is_main_process=dist.get_rank() == 0)
    model.save_pretrained(folder / "after", is_main_process=dist.get_rank() == 0)


@pytest.mark.needs_patches("diloco-peft", case="True")
@pytest.mark.needs_patches("diloco-transformers", case="False")
@pytest.mark.parametrize("lora", [False, True])
def test_save_pretrained_writes_the_merged_model(ranks, tmp_path, lora):
    ranks(2).run(save_pretrained_between_outer_steps, tmp_path, lora)
    inside, after = (load_file(next(tmp_path.glob(f"{name}/*.safetensors"))) for name in ("inside", "after"))
    assert_close(inside, after, 0)


def accelerate_steps(accelerator, model, optimizer, steps):
    for step in steps:
        for batch in training.micro_batches(step, 2):
            with accelerator.accumulate(model):
                accelerator.backward(model(*batch))
                optimizer.step()
                optimizer.zero_grad()


def prepared(**options):
    from accelerate import Accelerator

    accelerator, model = Accelerator(gradient_accumulation_steps=2, **options), training.make_model()
    return accelerator, *accelerator.prepare(model, training.adamw(model.parameters()))


@fresh_accelerate()
def accelerate_loop(folder, resume):
    accelerator, model, optimizer = prepared()
    if resume == "before":
        accelerator.load_state(folder)
    with DiLoCo(model, optimizer, every=EVERY):
        if resume == "inside":
            accelerator.load_state(folder)
        elif not resume:
            accelerate_steps(accelerator, model, optimizer, range(4))
            accelerator.save_state(folder)
        accelerate_steps(accelerator, model, optimizer, range(4, STEPS))
    return weights(accelerator.unwrap_model(model))


@pytest.mark.needs_patches("diloco-last-load", "diloco-accelerate")
def test_an_accelerate_loop_equals_the_simulation_and_resumes_exactly(ranks, tmp_path):
    final, _ = ranks(2).run(accelerate_loop, tmp_path, None)
    assert_close(final, simulate()[1])
    assert_close(load_file(tmp_path / "model.safetensors"), simulate(steps=4)[1])
    for resume in ("before", "inside"):
        assert_close(ranks(2).run(accelerate_loop, tmp_path, resume), [final, final], 0)


@fresh_accelerate()
def accelerate_with_deepspeed(folder):
    from accelerate import DeepSpeedPlugin

    settings = config(2, train_micro_batch_size_per_gpu=6)
    del settings["optimizer"]
    accelerator, model, optimizer = prepared(deepspeed_plugin=DeepSpeedPlugin(settings))
    accelerate_steps(accelerator, model, optimizer, range(STEPS))
    accelerator.save_model(model, folder)


def test_accelerate_takes_it_from_a_deepspeed_config(ranks, tmp_path):
    ranks(2).run(accelerate_with_deepspeed, tmp_path)
    assert_close(load_file(tmp_path / "model.safetensors"), simulate()[1])
