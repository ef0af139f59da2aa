"""A mixture of experts spread over two ranks, against one that computes every expert on the CPU."""

import functools

import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import nn

from integration.matrix.checks import problem
from tests.support import training

WIDTH, EXPERTS, EXPERT_RANKS = 13, 4, 2


class Dense(nn.Module):
    def __init__(self, k):
        super().__init__()
        self.k = k
        self.first, self.last = nn.Linear(training.FEATURES, WIDTH), nn.Linear(WIDTH, training.CLASSES)
        self.gate = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(EXPERTS)
        )

    def mix(self, hidden):
        shares, chosen = self.gate(hidden).softmax(1).topk(self.k)
        if self.k > 1:
            shares = shares / shares.sum(1, keepdim=True)
        outputs = torch.stack([expert(hidden) for expert in self.experts], 1)
        return (outputs.take_along_dim(chosen[..., None], 1) * shares[..., None]).sum(1)

    def forward(self, inputs, labels):
        return nn.functional.cross_entropy(self.last(self.mix(self.first(inputs))).float(), labels)


class Spread(nn.Module):
    """Takes the layers of `dense`, and this rank's share of its experts. No token is dropped."""

    forward = Dense.forward

    def __init__(self, dense):
        super().__init__()
        self.first, self.last = dense.first, dense.last
        exact = {"drop_tokens": False, "use_rts": False, "top2_2nd_expert_sampling": False, "min_capacity": 0}
        self.moe = MoE(WIDTH, dense.experts[0], EXPERTS, ep_size=EXPERT_RANKS, k=dense.k, **exact)
        self.moe.deepspeed_moe.gate.wg = dense.gate
        local = self.moe.deepspeed_moe.experts.deepspeed_experts
        for index, expert in enumerate(local, dist.get_rank() % EXPERT_RANKS * len(local)):
            expert.load_state_dict(dense.experts[index].state_dict())
            dense.experts[index] = expert

    def mix(self, hidden):
        return self.moe(hidden)[0]


def engine_for(case, dense, **changes):
    model = Spread(dense)
    groups = split_params_into_different_moe_groups_for_optimizer(
        {"params": list(model.parameters()), "name": "all"}
    )
    return problem.engine_for(problem.config(case, **changes), model, model_parameters=groups)


def local_weights(dense, engine):
    local = set(engine.module.parameters())
    return {name: p.detach().cpu().float() for name, p in dense.named_parameters() if p in local}


def trains(case, k=1, clip=0.0):
    make_dense = functools.partial(Dense, k)
    dense = training.make_model(make_dense)
    with engine_for(case, dense, gradient_clipping=clip) as engine:
        losses, weights = problem.train(engine), local_weights(dense, engine)
    reference = training.plain_training(problem.STEPS, clip=clip, model_class=make_dense)
    problem.assert_matches(case.dtype, losses, weights, reference)
