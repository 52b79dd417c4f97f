"""Graphs: rounds of messages along a list of edges, then a class for each node."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workload import (
    Batch,
    Program,
    normal,
)


@dataclass
class MessagePassing(Program):
    nodes: int = 700
    edges: int = 3000
    features: int = 19
    hidden: int = 24
    rounds: int = 2
    classes: int = 7

    def data(self, rng: np.random.Generator) -> Batch:
        sources, targets = rng.integers(self.nodes, size=(2, self.edges))
        labels = rng.integers(self.classes, size=self.nodes)
        return normal(rng, self.nodes, self.features), sources, targets, labels

    def model(self, torch: ModuleType) -> Any:
        nn = torch.nn
        model = nn.Module()
        model.embed = nn.Linear(self.features, self.hidden)
        model.updates = nn.ModuleList(
            nn.Linear(2 * self.hidden, self.hidden) for _ in range(self.rounds)
        )
        model.classify = nn.Linear(self.hidden, self.classes)
        return model

    def loss(
        self, torch: ModuleType, model: Any, features: Any, sources: Any, targets: Any, labels: Any
    ) -> Any:
        ones = torch.ones(self.edges, device=targets.device)
        degree = ones.new_zeros(self.nodes).index_add(0, targets, ones)
        state = model.embed(features)
        for update in model.updates:
            total = torch.zeros_like(state).index_add(0, targets, state[sources])
            neighbours = total / degree.clamp(min=1).unsqueeze(1)
            state = state + update(torch.cat([state, neighbours], dim=1)).relu()
        return torch.nn.functional.cross_entropy(model.classify(state), labels)
