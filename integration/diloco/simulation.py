"""DiLoCo as the paper gives it, in one process on the CPU, with torch's own SGD as the outer optimizer."""

import torch
from torch import nn

from tests.support import training

EVERY, STEPS = 3, 8  # Two rounds, so that the momentum acts, and part of a third.


def simulate(workers=2, steps=STEPS, clip=None, skipped=(), model_class=training.Classifier, **options):
    """Each worker's weights after `steps`, and their mean. `skipped` holds pairs of rank and step."""
    options = {"every": EVERY, "outer_lr": 1.0, "outer_momentum": 0.5, **options}
    shared, *models = (training.make_model(model_class) for _ in range(workers + 1))
    inner = [training.adamw(model.parameters()) for model in models]
    momentum = options["outer_momentum"]
    outer = torch.optim.SGD(shared.parameters(), options["outer_lr"], momentum, nesterov=momentum > 0)
    for step in range(steps):
        for rank, (model, optimizer) in enumerate(zip(models, inner, strict=True)):
            optimizer.zero_grad()
            model(*(whole.chunk(workers)[rank] for whole in training.global_batch(step))).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            if (rank, step) not in skipped:
                optimizer.step()
        if (step + 1) % options["every"] == 0:
            merged = mean_of([weights(model) for model in models])
            for name, parameter in shared.named_parameters():
                parameter.grad = parameter.detach() - merged[name]
            outer.step()
            for model in models:
                model.load_state_dict(shared.state_dict())
    own = [weights(model) for model in models]
    return own, mean_of(own)


def weights(model):
    return {name: value.detach().clone().cpu().float() for name, value in model.named_parameters()}


def mean_of(all_weights):
    return {name: torch.stack([each[name] for each in all_weights]).mean(0) for name in all_weights[0]}


def assert_close(actual, expected, tolerance=1e-5):
    """The default is for fp32, where only the order of sums differs."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def distance(first, second):
    return sum((first[name] - second[name]).square().sum() for name in first).sqrt().item()


def config(stage, options=None, **changes):
    changes = {"gradient_clipping": 0.0, "ds_mps": {"diloco": {"every": EVERY, **(options or {})}}, **changes}
    return training.deepspeed_config(stage, **changes)


class MostlyFrozen(training.Classifier):
    def __init__(self):
        super().__init__()
        self.layers[:-1].requires_grad_(False)
        self.ballast = nn.Parameter(torch.randn(100_000), requires_grad=False)
