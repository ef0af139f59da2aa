"""A plain Accelerate training loop. It runs as it is under every file in configs/accelerate.

accelerate launch --config_file configs/accelerate/zero2.yaml examples/accelerate_loop.py
"""

import argparse
import math

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ARMS = 3


def spiral(count: int) -> TensorDataset:
    """Points on the arms of a spiral, each labelled with its arm."""
    labels, radius = torch.arange(count) % ARMS, 0.1 + torch.rand(count)
    angle = 2 * math.pi * labels / ARMS + 4 * radius + 0.2 * torch.randn(count)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels)


@torch.no_grad()
def accuracy(accelerator: Accelerator, model: nn.Module, loader: DataLoader, dtype: torch.dtype) -> float:
    model.eval()
    # gather_for_metrics drops the samples that were repeated to fill the last batch.
    hits = [
        accelerator.gather_for_metrics(model(points.to(dtype)).argmax(1) == labels)
        for points, labels in loader
    ]
    return torch.cat(hits).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify the points of a spiral.")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be 1 or more")

    accelerator = Accelerator()
    set_seed(0)  # Every rank makes the same data, and `prepare` deals it out.
    model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, ARMS))
    model, optimizer, training, held_out = accelerator.prepare(
        model,
        torch.optim.AdamW(model.parameters(), lr=0.02),
        DataLoader(spiral(1024), batch_size=32, shuffle=True),
        DataLoader(spiral(250), batch_size=32),
    )
    dtype = next(model.parameters()).dtype  # In mixed precision, DeepSpeed casts the model itself.
    accelerator.print(
        f"{accelerator.num_processes} x {accelerator.device}, {accelerator.distributed_type.value}"
    )

    for epoch in range(1, args.epochs + 1):
        model.train()
        for points, labels in training:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(model(points.to(dtype)).float(), labels))
                optimizer.step()
                optimizer.zero_grad()
        accelerator.print(f"epoch {epoch}: accuracy {accuracy(accelerator, model, held_out, dtype):.3f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
