"""The models and data that the scripts share with their CPU reference."""

import torch
from torch import nn
from torch.nn import functional as F

STEPS, BATCH, VOCABULARY, LENGTH, WIDTH = 6, 8, 23, 8, 16
# With the usual 1e-8, Adam would turn rounding in a gradient near zero into a step of full size.
ADAMW = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1}
SGD = {"lr": 0.1, "momentum": 0.9}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        positions = torch.arange(LENGTH, device=tokens.device)
        return self.head(self.blocks(self.tokens(tokens) + self.positions(positions)))


def make_gpt(seed=0):
    torch.manual_seed(seed)
    return GPT()


def make_convnet():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.GELU()]
    layers += [nn.Conv2d(4, 6, 3, bias=False), nn.BatchNorm2d(6), nn.GELU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(24, 5))


def text(step):
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(step))
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def images(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(BATCH, 3, 6, 6, generator=generator), torch.randint(5, (BATCH,), generator=generator)


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten())
