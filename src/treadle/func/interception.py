"""Stands before the thread's recorder and executor while a transformed function runs.

A public call on batched tensors is recorded as one call on the physical tensors within them. When
that runs, or is traced, the function is taken apart into primitives, and each is batched by its
rule. So mapped code is deferred and compiled like any other.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from treadle.compiler.recurrence import function as recurrence
from treadle.core import identity, mutation
from treadle.core.backward import PULL_TO_EDGES
from treadle.core.devices import CPU, Device
from treadle.core.dispatch import APPLY, APPLY_VIEW, CustomEntry
from treadle.core.execution import Executor, context
from treadle.core.functions import creation
from treadle.core.primitives import Scatter, Shape
from treadle.core.random import Generator, chosen
from treadle.core.recording import Entry, unrecorded
from treadle.core.state import is_tensor
from treadle.core.stretch import NO_STRETCH
from treadle.core.tensor import Tensor
from treadle.core.trees import leaves_of, map_leaves, map_tensors
from treadle.func import rules
from treadle.func.batched import (
    Batched,
    Level,
    hide_axes,
    is_batched,
    refuse_autograd,
    show_axis,
    spread,
    unwrapped,
)
from treadle.func.composites import call_composite
from treadle.func.functions import apply_function

MOST_BATCHED_ENTRIES = 4096

Inspector = Callable[[Entry, list[Any]], None]  # Sees each call, with the leaves of its arguments.


class Interceptor:
    """Replaces the thread's recorder within `with`, and passes calls on with physical tensors."""

    records_all = True  # No call may take a short path round it.

    def __init__(self, level: Level | None = None, inspectors: Sequence[Inspector] = ()) -> None:
        outer: Any = context.recorder
        self._saved: tuple[Any, Executor] = outer, context.executor
        self._real: tuple[Any, Executor] = self._saved
        self.levels: tuple[Level, ...] = () if level is None else (level,)
        self.inspectors = tuple(inspectors)
        if isinstance(outer, Interceptor):
            self._real, self.levels = outer._real, outer.levels + self.levels
            self.inspectors += outer.inspectors
        self._own: tuple[Any, Any] = self, _ExampleExecutor(self._real[1])

    def __enter__(self) -> None:
        context.recorder, context.executor = self._own

    def __exit__(self, *exception: object) -> None:
        context.recorder, context.executor = self._saved
        del self._own

    def _aside(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            context.recorder, context.executor = self._real
            return function(*args, **kwargs)
        finally:
            context.recorder, context.executor = self._own

    def call(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        kwargs, recorder = kwargs or {}, self._real[0]
        leaves = leaves_of((args, kwargs))
        for inspector in self.inspectors:
            inspector(entry, leaves)
        if not (Batched in map(type, leaves) or (entry.draws and self.levels)):
            if recorder is None:
                return self._aside(entry.function, *args, **kwargs)
            return self._aside(recorder.call, entry, args, kwargs)
        if entry.makes_leaf or entry is PULL_TO_EDGES:
            refuse_autograd()
        if recorder is None:
            return _take_apart(entry, args, kwargs, self.levels)
        return self._record(entry, args, kwargs, [x for x in leaves if is_tensor(x)])

    def _record(self, entry: Entry, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        parts = [unwrapped(x) for x in tensors]
        levels = sorted({*self.levels, *(level for _, own in parts for level in own)})
        batching = _Batching(
            tuple((level.size, level.randomness) for level in levels),
            tuple(tuple(map(levels.index, own)) for _, own in parts),
        )
        args, kwargs = map_tensors(lambda x: unwrapped(x)[0], (args, kwargs))
        result, places = self._aside(self._real[0].call, _batched(entry, batching), args, kwargs)
        given, remaining = dict(zip((id(x) for x, _ in parts), tensors)), iter(places)

        def wrap(physical: Tensor) -> Tensor:
            own = tuple(levels[place] for place in next(remaining))
            operand = given.get(id(physical))
            is_operand = operand is not None and unwrapped(operand)[1] == own
            return operand if operand is not None and is_operand else hide_axes(physical, own)

        return map_tensors(wrap, result)

    def apply_function(self, function: Any, args: Sequence[Any]) -> Any:
        return apply_function(function, args, _within)

    # The rest of a recorder's work is the real one's. Within a recorded call there is none.

    @property
    def journal(self) -> Any:
        return self._real[0] and self._real[0].journal

    @property
    def stretch(self) -> Any:
        return self._real[0].stretch if self._real[0] else NO_STRETCH

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if (recorder := self._real[0]) is None:
            return lambda *args: None
        return functools.partial(self._aside, getattr(recorder, name))


def active_levels() -> tuple[Level, ...]:
    """The levels of the mapped functions that are running."""
    recorder: object = context.recorder
    levels = recorder.levels if isinstance(recorder, Interceptor) else ()
    return tuple(level for level in levels if level.has_examples)


def uninspected() -> contextlib.AbstractContextManager[None]:
    """Hides the calls of a block from the inspectors."""
    if not isinstance(context.recorder, Interceptor):
        return contextlib.nullcontext()
    interceptor = Interceptor()
    interceptor.inspectors = ()
    return interceptor


def _within(function: Callable[..., Any], *args: Any) -> Any:
    with Interceptor():
        return function(*args)


class _Batching(NamedTuple):
    """How the tensors of a call are batched, by structure and not by identity."""

    levels: tuple[tuple[int, str], ...]  # The size and randomness of each.
    places: tuple[tuple[int, ...], ...]  # For each tensor, the positions of its levels in those.


@functools.lru_cache(MOST_BATCHED_ENTRIES)
def _batched(entry: Entry, batching: _Batching) -> Entry:
    """The version of `entry` that takes physical tensors, which are batched as `batching` says.

    It returns the result, and for each tensor in that the positions of its levels.
    """

    @functools.wraps(entry.function, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        levels, places = [Level(*each) for each in batching.levels], iter(batching.places)
        wrapped: dict[object, Tensor] = {}  # An operand that is given twice stays one object.

        def wrap(physical: Tensor) -> Tensor:
            own = next(places)
            return wrapped.setdefault(
                (id(physical), own), hide_axes(physical, [levels[i] for i in own])
            )

        args, kwargs = map_tensors(wrap, (args, kwargs))
        interceptor = Interceptor()
        interceptor.levels = tuple(levels)
        with interceptor:
            result = interceptor.call(entry, args, kwargs)
        found = [unwrapped(x)[1] for x in leaves_of(result) if is_tensor(x)]
        physicals = map_tensors(lambda x: unwrapped(x)[0], result)
        return physicals, tuple(tuple(map(levels.index, own)) for own in found)

    return Entry(function, entry.only_moves, entry.writes, entry.draws, entry.is_long)


class _UnbatchedTarget(RuntimeError):
    """Raised when batched values are written in place to a tensor that all examples share."""


def _take_apart(entry: Entry, args: Any, kwargs: dict[str, Any], levels: Sequence[Level]) -> Any:
    """Runs a call on batched tensors: by its batching rule, or else by the calls that it makes."""
    if entry is APPLY or entry is APPLY_VIEW:
        level = _latest(args[1:])
        return Batched(rules.batch(args[0], level, *args[1:]), level)
    if isinstance(entry, CustomEntry):
        return call_composite(entry, args, kwargs, _within)
    if (rule := _RULES.get(entry.function)) is not None:
        return rule(*args, **kwargs)
    if entry.function in _LIKE_THEIR_OPERAND:
        _, own = unwrapped(args[0] if args else kwargs["input"])
        return spread(entry.function(*args, **kwargs), own).clone()
    if entry.draws and not isinstance(context.generator, _BatchedGenerator):
        return _draw(entry, args, kwargs, levels)
    try:
        return entry.function(*args, **kwargs)
    except _UnbatchedTarget:
        if entry.writes:
            raise
    # It wrote to a copy of its first operand, as `scatter` does.
    tensors = [x for x in leaves_of((args, kwargs)) if is_tensor(x)]
    first = spread(tensors[0], sorted({level for x in tensors for level in unwrapped(x)[1]}))
    args, kwargs = map_tensors(lambda x: first if x is tensors[0] else x, (args, kwargs))
    return entry.function(*args, **kwargs)


def _latest(tensors: Sequence[Tensor]) -> Level:
    return max(x.level for x in tensors if type(x) is Batched)


def _target_level(target: Tensor, *sources: Tensor) -> Level:
    if not is_batched(target, level := _latest([target, *sources])):
        raise _UnbatchedTarget(
            "vmap: cannot write batched values in place to a tensor that is not batched; use the "
            "out-of-place form, or make the target with new_zeros() or zeros_like() of a batched "
            "tensor"
        )
    return level


def _write(target: Tensor, value: Tensor) -> Tensor:
    level = _target_level(target, value)
    if is_batched(value, level):
        value = show_axis(value.expand(target.shape), level)
    mutation.write(show_axis(target, level), value)
    return target


def _scatter_into(table: Tensor, scatter: Scatter, index: Tensor, values: Tensor) -> None:
    level = _target_level(table, index, values)
    physicals = [show_axis(x, level) for x in (table, index, values)]
    mutation.scatter_into(Scatter(scatter.combine, scatter.batch_axes + 1), *physicals)


_RULES: dict[object, Callable[..., Any]] = {
    unrecorded(mutation.write): _write,
    unrecorded(mutation._scatter_into): _scatter_into,
    unrecorded(identity._detach_in_stretch): lambda x: Batched(x.inner.detach(), x.level),
    unrecorded(recurrence._looped): recurrence._unrolled,
}

# Their results are batched, as in PyTorch, so that batched values can be written to them.
_LIKE_THEIR_OPERAND = frozenset(
    unrecorded(getattr(creation, name))
    for name in (
        *("empty_like", "full_like", "ones_like", "zeros_like"),
        *("new_full", "new_ones", "new_zeros"),
    )
)


class _BatchedGenerator(Generator):
    """Draws from another generator, for each example or once for all, as each level asks."""

    def __init__(self, source: Generator, levels: Sequence[Level]) -> None:
        self._source, self._levels = source, levels

    def words(self, shape: Shape, device: Device = CPU) -> Tensor:
        if any(level.randomness == "error" for level in self._levels):
            raise RuntimeError(
                "vmap: the function draws random numbers; pass randomness='different' to draw for "
                "each example, or randomness='same' to draw once for all"
            )
        apart = [level for level in self._levels if level.randomness == "different"]
        return hide_axes(self._source.words((*(x.size for x in apart), *shape), device), apart)


def _draw(entry: Entry, args: Any, kwargs: dict[str, Any], levels: Sequence[Level]) -> Any:
    def batched(x: Any) -> Any:
        return _BatchedGenerator(x, levels) if isinstance(x, Generator) else x

    args, kwargs = map_leaves(batched, (args, kwargs))
    previous, context.generator = context.generator, batched(chosen(None))
    try:
        return entry.function(*args, **kwargs)
    finally:
        context.generator = previous


class _ExampleExecutor:
    """Answers for one example of a batched tensor, and leaves the rest to the real executor."""

    def __init__(self, real: Executor) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def layout(self, tensor: Tensor) -> np.ndarray:
        physical, levels = unwrapped(tensor)
        layout, hidden = self._real.layout(physical), len(levels)
        if not hidden:
            return layout
        return as_strided(layout, layout.shape[hidden:], layout.strides[hidden:])

    def is_iota(self, tensor: Tensor) -> bool:
        return type(tensor) is not Batched and self._real.is_iota(tensor)

    def read(self, tensor: Tensor, purpose: str) -> np.ndarray:
        if type(tensor) is Batched:
            raise RuntimeError(
                f"vmap: {purpose} needs the values of a batched tensor, which differ from example "
                "to example; use treadle.where, or return the tensor"
            )
        return self._real.read(tensor, purpose)
