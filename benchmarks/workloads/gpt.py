"""A character-level transformer with pre-norm blocks."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import (
    Batch,
    Workload,
    perceptron,
)


@dataclass
class Gpt(Workload):
    batch: int = 12
    depth: int = 4
    width: int = 128
    heads: int = 4
    positions: int = 64
    tokens: int = 65

    target = 3.3

    def data(self, rng: np.random.Generator) -> Batch:
        text = rng.integers(self.tokens, size=(self.batch, self.positions + 1))
        return text[:, :-1].copy(), text[:, 1:].copy()

    def model(self, torch: ModuleType) -> Any:
        nn, width, heads = torch.nn, self.width, self.heads

        class Block(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.attention_norm = nn.LayerNorm(width)
                # A bias on the keys has no gradient, so Adam would move it by rounding noise.
                self.query_key_value = nn.Linear(width, 3 * width, bias=False)
                self.projection = nn.Linear(width, width)
                self.perceptron_norm = nn.LayerNorm(width)
                self.perceptron = perceptron(torch, [width, 4 * width, width], "GELU")

            def forward(self, x: Any) -> Any:
                query, key, value = (
                    part.view(*x.shape[:2], heads, -1).transpose(1, 2)
                    for part in self.query_key_value(self.attention_norm(x)).split(width, dim=2)
                )
                mixed = nn.functional.scaled_dot_product_attention(
                    query, key, value, is_causal=True
                )
                x = x + self.projection(mixed.transpose(1, 2).reshape(x.shape))
                return x + self.perceptron(self.perceptron_norm(x))

        model = nn.Module()
        model.token_table = nn.Embedding(self.tokens, width)
        model.position_table = nn.Parameter(0.02 * torch.randn(self.positions, width))
        model.blocks = nn.Sequential(*(Block() for _ in range(self.depth)))
        model.norm = nn.LayerNorm(width)
        model.output = nn.Linear(width, self.tokens)
        return model

    def loss(self, torch: ModuleType, model: Any, text: Any, following: Any) -> Any:
        x = model.blocks(model.token_table(text) + model.position_table)
        logits = model.output(model.norm(x))
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), following.flatten())

    def flops(self) -> int:
        # Attention is two products, of which the causal mask leaves half.
        block = 12 * self.width**2 + self.positions * self.width
        return 6 * self.batch * self.positions * (self.depth * block + self.width * self.tokens)
