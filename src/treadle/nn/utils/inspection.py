"""Looking at a model without changing it: a table of its layers, shapes and parameters."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from treadle import Tensor, no_grad
from treadle.core.trees import leaves_of
from treadle.nn.modules.module import Module


@contextlib.contextmanager
def evaluating(model: object) -> Iterator[None]:
    """Puts a module in evaluation mode, and afterwards each of its parts back in its own mode."""
    modes = {part: part.training for part in model.modules()} if isinstance(model, Module) else {}
    try:
        if isinstance(model, Module):
            model.eval()
        yield
    finally:
        for part, training in modes.items():
            part.training = training


@dataclass
class Row:
    """A module, `depth` levels down. `outputs` has the shapes of each call's results."""

    name: str
    depth: int
    kind: str
    outputs: list[list[tuple[int, ...]]]
    parameters: int  # Its own, without those of its children.

    def cells(self) -> tuple[str, ...]:
        calls = [", ".join(str(list(shape)) for shape in call) for call in self.outputs]
        shapes = "; ".join(dict.fromkeys(calls))
        repeats = f" ({len(calls)} calls)" if len(calls) > 1 else ""
        own_name = self.name.rpartition(".")[2]
        count = f"{self.parameters:,}" if self.parameters else ""
        return "  " * self.depth + (own_name or "model"), self.kind, shapes + repeats, count


@dataclass(repr=False)
class Summary:
    """A table of a model's layers, for printing. The totals count a shared parameter once."""

    rows: list[Row]
    parameters: int
    trainable: int
    bytes: int

    def __repr__(self) -> str:
        table = [("Layer", "Type", "Output", "Parameters"), *(row.cells() for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*table)]
        heading, *body = (
            "  ".join(map("{:{}{}}".format, cells, "<<<>", widths)).rstrip() for cells in table
        )
        rule = "-" * len(heading)
        totals = f"{self.parameters:,} parameters, {self.trainable:,} trainable"
        return "\n".join([heading, rule, *body, rule, f"{totals}, {self.bytes:,} bytes"])


def summary(model: Module, *args: Any, **kwargs: Any) -> Summary:
    """A printable table of each layer's type, output shapes and number of parameters.

    It runs the model once on these arguments, in evaluation mode and without gradients. PyTorch
    lacks it.
    """
    if not isinstance(model, Module):
        raise TypeError(f"summary: expected a module, got {type(model).__name__}")
    rows = {
        part: Row(
            name,
            name.count(".") + bool(name),
            type(part).__name__,
            [],
            sum(parameter.numel() for parameter in part.parameters(recurse=False)),
        )
        for name, part in model.named_modules()
    }

    def note(part: Module, _: object, output: object) -> None:
        rows[part].outputs.append(
            [tuple(x.shape) for x in leaves_of(output) if isinstance(x, Tensor)]
        )

    with contextlib.ExitStack() as hooks, evaluating(model), no_grad():
        for part in rows:
            hooks.callback(part.register_forward_hook(note).remove)
        # The class's own call: a compiled module's would replay a trace, and run no hook.
        Module.__call__(model, *args, **kwargs)
    parameters = list(model.parameters())
    return Summary(
        list(rows.values()),
        sum(parameter.numel() for parameter in parameters),
        sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        sum(parameter.numel() * parameter.element_size() for parameter in parameters),
    )
