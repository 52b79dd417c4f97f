"""What the built-in modules share: settings that are declared once, and printed."""

from __future__ import annotations

import dataclasses
import inspect
from typing import TypeVar, dataclass_transform

from treadle import Tensor
from treadle.nn.modules.module import Module

Kind = TypeVar("Kind")


class Layer(Module):
    """A module that prints those arguments of its constructor that are not the default."""

    def extra_repr(self) -> str:
        shown = []
        for name, argument in inspect.signature(type(self).__init__).parameters.items():
            value = vars(self).get(name, argument.default)
            if name == "bias" and (value is None or isinstance(value, Tensor)):
                value = value is not None
            if not isinstance(value, Tensor | Module) and not _is_default(value, argument.default):
                shown.append(f"{name}={value!r}")
        return ", ".join(shown)


def _is_default(value: object, default: object) -> bool:
    """A size that is kept for each axis counts if each is the default."""
    return all(repr(x) == repr(default) for x in (value if isinstance(value, tuple) else [value]))


@dataclass_transform(eq_default=False)
def settings(layer: type[Kind]) -> type[Kind]:
    """Makes the constructor of a layer without tensors from its annotated attributes."""
    return dataclasses.dataclass(eq=False, repr=False)(layer)
