"""A user's script: `lightning_script.py PACKAGE STRATEGY OPTIONS_AS_JSON`. Each rank saves what it saw."""

from tests.support import like_macos  # noqa: F401

# isort: split
import json
import sys

import torch
import torch.distributed as dist

from ds_mps.device import memory
from integration.frameworks import lightning_jobs


def report(weights):
    torch.save({"weights": weights, "limit": memory.allocation_limit()}, f"rank{dist.get_rank()}.pt")


def spawned(fabric):
    network = lightning_jobs.make_network()
    model, optimizer = fabric.setup(network, lightning_jobs.make_optimizer(network.parameters()))
    loader = fabric.setup_dataloaders(lightning_jobs.make_loader(lightning_jobs.GLOBAL_BATCH // 2))
    for _ in range(lightning_jobs.EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            fabric.backward(lightning_jobs.loss_of(model, batch))
            optimizer.step()
    report(lightning_jobs.weights_of(network))


if __name__ == "__main__":
    package, strategy, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    if strategy == "ddp_spawn":
        from lightning import Fabric

        Fabric(strategy=strategy, **options).launch(spawned)
    else:
        report(lightning_jobs.train(package, strategy, "checkpoints", **options))
