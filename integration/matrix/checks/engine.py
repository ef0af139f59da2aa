"""Options of the data-parallel engine."""

import functools

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

from integration.matrix.checks import problem
from integration.matrix.checks.problem import STEPS, assert_trains_as_plain, engine_for
from tests.support import training
from tests.support.training import Classifier, make_model


class Frozen(Classifier):
    def __init__(self):
        super().__init__()
        self.layers[3].requires_grad_(False)


class Unused(Classifier):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(3, 7)


class Branching(Classifier):
    """Takes one of two last layers in turn, as a router or an optional input would make it."""

    def __init__(self, calls_per_step):
        super().__init__()
        self.heads = nn.ModuleList([self.layers.pop(-1), nn.Linear(13, training.CLASSES)])
        self.calls, self.calls_per_step = 0, calls_per_step

    def forward(self, inputs, labels):
        head = self.heads[self.calls // self.calls_per_step % 2]
        self.calls += 1
        return nn.functional.cross_entropy(head(self.layers(inputs)).float(), labels)


class Tied(Classifier):
    def __init__(self):
        super().__init__()
        first, second = nn.Linear(37, 37), nn.Linear(37, 37)
        second.weight = first.weight
        self.layers = nn.Sequential(*self.layers[:3], first, nn.Tanh(), second, *self.layers[3:])


def trains(case, model_class=Classifier, **changes):
    with engine_for(problem.config(case, **changes), make_model(model_class)) as engine:
        assert_trains_as_plain(case, engine, model_class=model_class, clip=changes.get("gradient_clipping"))


def accumulates_in_fp32(case):
    """In bf16, with its 8 bits, 1 + 2**-12 - 1 would be nothing."""
    model = make_model()
    settings = problem.config(case, accumulation=3, data_types={"grad_accum_dtype": "fp32"})
    with engine_for(settings, model) as engine:
        assert_trains_as_plain(case, engine)
        bias, values = model.layers[0].bias, [-1.0, 2.0**-12, 1.0]
        *others, last = problem.micro_batches(engine, STEPS)
        with bias.register_hook(lambda gradient: torch.full_like(gradient, values.pop())):
            problem.take_step(engine, others)
            engine.backward(engine(*last))
        total = deepspeed.utils.safe_get_full_grad(bias).cpu()
        engine.step()
    assert total.tolist() == [2.0**-12] * len(total), total


def unused_parameters(case):
    # ZeRO gives an unused parameter a zero gradient where PyTorch gives none, so only weight decay differs.
    adam = training.ADAM | {"weight_decay": 0.0}
    settings = problem.config(case, optimizer={"type": "AdamW", "params": dict(adam)})
    with engine_for(settings, make_model(Unused)) as engine:
        plain = functools.partial(torch.optim.AdamW, **adam)
        assert_trains_as_plain(case, engine, model_class=Unused, make_optimizer=plain)


def idle_parameters(case, **changes):
    # Without momentum, the zero gradient that ZeRO gives an idle parameter moves it no more than none does.
    plain_sgd, model = functools.partial(torch.optim.SGD, lr=0.3), make_model(lambda: Branching(2))
    untested = {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    settings = problem.config(case, optimizer=None, **untested, **changes)
    with engine_for(settings, model, optimizer=plain_sgd(model.parameters())) as engine:
        assert_trains_as_plain(case, engine, model_class=lambda: Branching(1), make_optimizer=plain_sgd)


def zero_init(case):
    settings = problem.config(case)
    with deepspeed.zero.Init(config_dict_or_path=settings):
        model = Classifier()
        # As for a rotary embedding's frequencies, which 16 bits would spoil.
        assert torch.arange(3, dtype=torch.float32).dtype == torch.float32
    for parameter, start in zip(model.parameters(), make_model().parameters(), strict=True):
        assert parameter.numel() == 0
        assert parameter.ds_tensor.numel() == -(-start.numel() // dist.get_world_size())
        with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0), torch.no_grad():
            if dist.get_rank() == 0:
                parameter.copy_(start.to(parameter.dtype))
    with engine_for(settings, model) as engine:
        assert_trains_as_plain(case, engine)


def sgd(parameters):
    parameters = list(parameters)
    groups = [{"params": parameters[::2], "weight_decay": 0.1}, {"params": parameters[1::2], "lr": 0.1}]
    return torch.optim.SGD(groups, lr=0.3, momentum=0.9)


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)


def scheduled_sgd(parameters):
    optimizer = sgd(parameters)
    scheduler = halving(optimizer)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return optimizer


def client_optimizer(case):
    model = make_model()
    settings = problem.config(case, optimizer=None, zero_allow_untested_optimizer=True)
    with engine_for(settings, model, optimizer=sgd(model.parameters()), lr_scheduler=halving) as engine:
        assert_trains_as_plain(case, engine, make_optimizer=scheduled_sgd)


def overflowing(gradient):
    """One element on one rank. Under ZeRO only its owner sees it, and has to tell the others."""
    gradient = gradient.clone()
    if dist.get_rank() == dist.get_world_size() - 1:
        gradient[0] = float("inf")
    return gradient


def overflow(case, **changes):
    fp16 = {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}
    with engine_for(problem.config(case, fp16=fp16, **changes)) as engine:
        losses = problem.train(engine, range(2))
        before = training.full_weights(engine)
        with engine.module.layers[0].bias.register_hook(overflowing):
            problem.take_step(engine, problem.micro_batches(engine, 99))
        after, skipped = training.full_weights(engine), engine.skipped_steps
        scale = getattr(engine.optimizer, "loss_scale_config", engine.optimizer).cur_scale
        losses += problem.train(engine, range(2, STEPS))
        weights = training.full_weights(engine)
    assert (skipped, scale) == (1, 2**7)
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    problem.assert_matches(case.dtype, losses, weights, training.plain_training(STEPS))


def autocast(case):
    dtype, seen = problem.DTYPES[case.dtype], set()
    settings = training.deepspeed_config(
        case.stage, torch_autocast={"enabled": True, "dtype": str(dtype)[6:]}
    )
    model = make_model()
    model.layers[0].register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    with engine_for(settings, model) as engine:
        assert_trains_as_plain(case, engine)
    assert seen == {dtype}
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def compiled(case):
    counters = torch._dynamo.utils.counters["stats"]
    torch.compiler.reset()
    before = counters["unique_graphs"]
    with engine_for(problem.config(case)) as engine:
        engine.compile()
        assert_trains_as_plain(case, engine)
    assert counters["unique_graphs"] > before
