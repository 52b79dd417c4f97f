"""Calling a model on a batch that may also hold targets, and joining the batches' outputs."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import treadle
from treadle import Tensor, nn
from treadle.train.step import Forward


def forward_for(model: nn.Module) -> Forward:
    """What passes a batch's inputs to the model, going by the parameters of its `forward`."""
    parameters = inspect.signature(model.forward).parameters.values()
    named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    names, required = [x.name for x in named], [x.name for x in named if x.default is x.empty]
    count = max(len(required), 1)

    def forward(model: nn.Module, batch: Any) -> Any:
        if isinstance(batch, list | tuple):
            return model(*batch[:count])
        if isinstance(batch, dict) and required and all([name in batch for name in required]):  # noqa: C419
            return model(**{name: batch[name] for name in names if name in batch})
        return model(batch)

    return forward


def joined(outputs: Sequence[Any]) -> Any:
    """One output with the rows of all: a tensor, or tuples, lists and dicts of them."""
    match first := outputs[0]:
        case None:
            return None
        case Tensor():
            return treadle.cat([x if x.ndim else x[None] for x in outputs])
        case Mapping():
            return {key: joined([output[key] for output in outputs]) for key in first}
        case tuple() | list():
            parts = list(map(joined, zip(*outputs)))
            return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    raise TypeError(f"predict: the model must return tensors, not a {type(first).__name__}")
