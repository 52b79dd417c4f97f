"""Tells a function of PyTorch's tensors from one of treadle's, before it has run.

The search is short and can miss. Such a function still runs its Python on every call, with
PyTorch's results and at PyTorch's speed.
"""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from treadle.core.state import TensorState

MOST_OBJECTS = 4000
MOST_ITEMS = 64  # Of one container.

_PYTORCH_KINDS = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)
_LIBRARIES = ("numpy", "torch", "treadle")  # Their own code leads to no model.
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})


def reaches_pytorch(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """The nearest tensor or model decides. With none in sight, the libraries that it names do."""
    queue: deque[Any] = deque([*args, *kwargs.values(), function])
    seen: dict[int, Any] = {}
    libraries = set()
    while queue and len(seen) < MOST_OBJECTS:
        value = queue.popleft()
        kind = type(value)
        if kind in _PLAIN or id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(kind, TensorState):
            return False
        if issubclass(kind, _PYTORCH_KINDS):
            return True
        if issubclass(kind, ModuleType):
            libraries.add(_package(vars(value)))
        elif kind is FunctionType and _package(value.__globals__) in _LIBRARIES:
            libraries.add(str(value.__module__).partition(".")[0])  # A wrapper has the original's.
        elif issubclass(kind, type):
            libraries.update(str(base.__module__).partition(".")[0] for base in value.__mro__)
        else:
            queue.extend(_parts(value))
    return "torch" in libraries and "treadle" not in libraries


def _package(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _parts(value: Any) -> Iterable[Any]:
    """What an object holds. None of its own code is run."""
    kind = type(value)
    if kind is FunctionType:
        names = list(_names(value.__code__))
        named = [value.__globals__.get(name) for name in names]
        for module in [each for each in named if type(each) is ModuleType]:
            if _package(vars(module)) not in _LIBRARIES:  # Such as `helpers.model`.
                named += [vars(module).get(name) for name in names]
        return [*(value.__closure__ or ()), value.__defaults__, *named]
    if kind is MethodType:
        return value.__self__, value.__func__
    if issubclass(kind, functools.partial):
        return value.func, value.args, value.keywords
    for container in (dict, list, tuple):
        if issubclass(kind, container):
            items = dict.values(value) if container is dict else container.__iter__(value)
            return list(itertools.islice(items, MOST_ITEMS))
    try:
        if kind is CellType:
            return [value.cell_contents]
        return list(object.__getattribute__(value, "__dict__").values())
    except (AttributeError, ValueError):  # It has no attributes, or the cell is empty.
        return ()


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
