"""A byte-level transformer, and real text for it that ships with Python."""

import inspect
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

CONTEXT = 64
_PAGE = 2048


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.think = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attend(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        return x + self.think(x)


class LanguageModel(nn.Module):
    """`forward` takes rows of CONTEXT + 1 bytes, and returns the loss in nats per byte."""

    def __init__(self, width: int = 64, depth: int = 2) -> None:
        super().__init__()
        self.embed = nn.Embedding(128, width)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.position = nn.Parameter(0.1 * torch.randn(CONTEXT, width))
        blocks = [Block(width) for _ in range(depth)]
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, 128))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        logits = self.layers(self.embed(rows[:, :-1]) + self.position)
        return functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def _prose() -> str:
    """The language reference, as `help()` shows it. Topics overlap, so repeated paragraphs are dropped."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    return "\n".join(dict.fromkeys(paragraphs))


def _code() -> str:
    modules = sorted(Path(inspect.__file__).parent.glob("[a-d]*.py"))
    lines = (line.strip() for path in modules for line in path.read_text("utf-8").splitlines())
    return "\n".join(filter(None, lines))


class Text:
    """Every tenth page is held out."""

    def __init__(self, kind: str) -> None:
        data = {"prose": _prose, "code": _code}[kind]().encode("ascii", "ignore")
        pages = torch.tensor(list(data)).split(_PAGE)
        self._training = torch.cat([page for number, page in enumerate(pages) if number % 10])
        rows = torch.cat(pages[::10]).unfold(0, CONTEXT + 1, CONTEXT)
        self.held_out = rows[:: max(1, len(rows) // 200)].contiguous()

    def batch(self, step: int, rank: int, rows: int, seed: int = 0) -> torch.Tensor:
        generator = torch.Generator().manual_seed((seed * 10**6 + step) * 100 + rank)
        starts = torch.randint(len(self._training) - CONTEXT, (rows, 1), generator=generator)
        return self._training[starts + torch.arange(CONTEXT + 1)]
