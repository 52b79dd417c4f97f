"""Finds and replaces symbolic sizes in what a trace has left: shapes, primitives, options."""

from __future__ import annotations

import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

from treadle.core.sizes.integers import DerivedFloat, SymbolicInt
from treadle.core.sizes.polynomials import Symbol
from treadle.core.sizes.shapes import Span, span

Value = TypeVar("Value")

MAX_KINDS = 1024

_CONTAINERS = (list, tuple, Span, DerivedFloat, types.MethodType, functools.partial)


def substitute(value: Value, sizes: Mapping[Symbol, int]) -> Value:
    """`value` with each symbol replaced by its entry in `sizes`.

    The entries may be the symbolic sizes of another trace.
    """
    return mapped(value, lambda size: size.polynomial.evaluate(sizes))


def is_symbolic(value: object) -> bool:
    """Whether there is a symbolic size anywhere in `value`."""
    try:
        mapped(value, _stop)
    except StopIteration:
        return True
    return False


def _stop(size: SymbolicInt) -> NoReturn:
    raise StopIteration


def symbols_in(value: object) -> list[Symbol]:
    """The symbols anywhere in `value`, sorted."""
    found: set[Symbol] = set()
    mapped(value, lambda size: found.update(size.polynomial.symbols) or size)  # type: ignore[func-returns-value]
    return sorted(found)


def resolved(value: Value) -> Value:
    """`value` with each size in its simplest form, under the equalities of its trace so far."""
    return mapped(value, lambda size: size.like(size.assumptions.resolve(size.polynomial)))


def mapped(value: Any, function: Callable[[SymbolicInt], Any]) -> Any:
    """Replaces each symbolic size in `value` by `function(size)`. It copies only what changes.

    It looks into sequences, dataclasses, bound methods and keywords. Any other class that holds
    sizes must have a method `with_sizes(function)`.
    """
    kind: Any = type(value)
    if kind is SymbolicInt:
        return function(value)
    if not _may_hold_sizes(kind):
        return value
    if hasattr(kind, "with_sizes"):
        return value.with_sizes(function)
    parts, rebuild = _taken_apart(value)
    new = [part if type(part) is int else mapped(part, function) for part in parts]
    return value if all(map(operator.is_, new, parts)) else rebuild(new)


def _taken_apart(value: Any) -> tuple[Any, Callable[[list[Any]], Any]]:
    """The parts of a value that may hold a size, and how to make a like one from others."""
    kind: Any = type(value)
    if isinstance(value, list):
        return value, list
    if isinstance(value, tuple):
        return value, functools.partial(tuple.__new__, kind)
    if kind is Span:
        return (value.start, value.count), lambda parts: span(parts[0], parts[1], value.step)
    if kind is DerivedFloat:
        return value.operands, lambda parts: value.function(*parts)
    if kind is types.MethodType:
        return (value.__self__,), lambda parts: types.MethodType(value.__func__, *parts)
    if kind is functools.partial:
        names = list(value.keywords)
        return list(value.keywords.values()), lambda parts: functools.partial(
            value.func, *value.args, **dict(zip(names, parts))
        )
    names = _fields(kind)
    return [getattr(value, name) for name in names], lambda parts: dataclasses.replace(
        value, **dict(zip(names, parts))
    )


@functools.lru_cache(MAX_KINDS)
def _may_hold_sizes(kind: Any) -> bool:
    return issubclass(kind, _CONTAINERS) or hasattr(kind, "with_sizes") or bool(_fields(kind))


@functools.lru_cache(MAX_KINDS)
def _fields(kind: type) -> list[str]:
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return [field.name for field in fields if field.init and field.compare]
