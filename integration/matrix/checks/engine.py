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


class Tied(Classifier):
    def __init__(self):
        super().__init__()
        first, second = nn.Linear(37, 37), nn.Linear(37, 37)
        second.weight = first.weight
        self.layers = nn.Sequential(*self.layers[:3], first, nn.Tanh(), second, *self.layers[3:])


def trains(case, model_class=Classifier, **changes):
    with engine_for(problem.config(case, **changes), make_model(model_class)) as engine:
        assert_trains_as_plain(case, engine, model_class=model_class, clip=changes.get("gradient_clipping"))


def unused_parameters(case):
    # ZeRO gives an unused parameter a zero gradient where PyTorch gives none, so only weight decay differs.
    adam = training.ADAM | {"weight_decay": 0.0}
    settings = problem.config(case, optimizer={"type": "AdamW", "params": dict(adam)})
    with engine_for(settings, make_model(Unused)) as engine:
        plain = functools.partial(torch.optim.AdamW, **adam)
        assert_trains_as_plain(case, engine, model_class=Unused, make_optimizer=plain)


def zero_init(case):
    settings = problem.config(case)
    with deepspeed.zero.Init(config_dict_or_path=settings):
        model = Classifier()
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


def overflow(case, **changes):
    fp16 = {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}
    with engine_for(problem.config(case, fp16=fp16, **changes)) as engine:
        losses = problem.train(engine, range(2))
        before = training.full_weights(engine)
        batches = problem.micro_batches(engine, 99)
        if dist.get_rank() == dist.get_world_size() - 1:
            batches[0][0][0, 0] = float("inf")
        problem.take_step(engine, batches)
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
