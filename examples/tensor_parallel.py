"""Split an MLP across ranks: the first layer by output columns, the second by input rows.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import torch
import torch.distributed as dist
from torch import nn

from ds_mps import parallel


class SplitMLP(nn.Module):
    """This rank's share of `Sequential(first, GELU, second)`."""

    def __init__(self, first: nn.Linear, second: nn.Linear) -> None:
        super().__init__()

        def share(weight: torch.Tensor, dim: int) -> nn.Parameter:
            return nn.Parameter(weight.detach().chunk(dist.get_world_size(), dim)[dist.get_rank()].clone())

        self.first_weight, self.first_bias = share(first.weight, 0), share(first.bias, 0)
        self.second_weight = share(second.weight, 1)
        self.second_bias = nn.Parameter(second.bias.detach().clone())

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        inputs = parallel.copy_to_model_parallel_region(inputs)
        hidden = nn.functional.gelu(nn.functional.linear(inputs, self.first_weight, self.first_bias))
        partial = nn.functional.linear(hidden, self.second_weight)
        return parallel.reduce_from_model_parallel_region(partial) + self.second_bias


def train(model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> list[float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for _ in range(5):
        loss = nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    dist.init_process_group()
    torch.manual_seed(0)  # Every rank starts from the same whole model and sees the same data.
    whole = nn.Sequential(nn.Linear(16, 48), nn.GELU(), nn.Linear(48, 4))
    inputs, targets = torch.randn(32, 16), torch.randn(32, 4)
    split = train(SplitMLP(whole[0], whole[2]).to("mps"), inputs.to("mps"), targets.to("mps"))
    if dist.get_rank() == 0:
        for ours, plain in zip(split, train(whole, inputs, targets), strict=True):
            print(f"loss {ours:.6f} split on mps, {plain:.6f} whole on the CPU")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
