"""The training problem of tests/support/training.py, at a case's stage and dtype, on either accelerator."""

import contextlib

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from tests.support import training

STEPS = 3
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISION = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 8}},
}
# In fp32 only the order of sums differs. In 16 bits, rounding moves a loss near 1 by up to about one unit in
# its last place. test_support_table.py shows that each catches gradients wrong by a factor of two.
TOLERANCE = {"fp32": 1e-5, "bf16": 2**-7, "fp16": 2**-10}


def device():
    return get_accelerator().device_name()


def config(case, **changes):
    result = training.deepspeed_config(case.stage, **(PRECISION[case.dtype] | changes))
    if device() == "cpu" and result["optimizer"]:
        result["optimizer"]["params"]["torch_adam"] = True  # The CPU accelerator would compile its own.
    return {key: value for key, value in result.items() if value is not None}


@contextlib.contextmanager
def engine_for(settings, model=None, **options):
    model = training.make_model() if model is None else model
    options.setdefault("model_parameters", [p for p in model.parameters() if p.requires_grad])
    engine = deepspeed.initialize(model=model, config=settings, **options)[0]
    try:
        yield engine
    finally:
        engine.destroy()


def micro_batches(engine, step, share=None):
    """`share` is (index, count) among the ranks that get different samples; by default, all of them."""
    index, count = share or (dist.get_rank(), dist.get_world_size())
    dtype, accumulation = next(engine.parameters()).dtype, engine.gradient_accumulation_steps()
    inputs, labels = (whole.chunk(count)[index].chunk(accumulation) for whole in training.global_batch(step))
    return [(x.to(dtype).to(device()), y.to(device())) for x, y in zip(inputs, labels, strict=True)]


def take_step(engine, batches):
    total = 0.0
    for batch in batches:
        loss = engine(*batch)
        engine.backward(loss)
        engine.step()
        total += loss.item()
    return total / len(batches)


def train(engine, steps=range(STEPS), share=None):
    """The global loss of each step."""
    return training.mean_over_ranks([take_step(engine, micro_batches(engine, step, share)) for step in steps])


def assert_matches(dtype, losses, weights, reference):
    """`weights` may be those of this rank alone."""
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(losses, reference[0][-len(losses) :], rtol=0, atol=tolerance)
    # In 16 bits a weight carries the rounding of each step's gradient, which Adam magnifies by lr / eps = 3.
    tolerance *= 1 if dtype == "fp32" else 4
    torch.testing.assert_close(
        weights, {name: reference[1][name] for name in weights}, rtol=0, atol=tolerance
    )


def assert_trains_as_plain(case, engine, steps=STEPS, share=None, **reference):
    losses, weights = train(engine, range(steps), share), training.full_weights(engine)
    assert_matches(case.dtype, losses, weights, training.plain_training(steps, **reference))
