"""Marks the public functions whose calls are recorded, each call as one entry.

A recorded function may only compute from its arguments: it runs while its stretch is cold, and
once more on placeholders to be compiled, but not on later calls. A function without the mark is
still right, and the calls that it makes are recorded one by one.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from treadle.core.execution import context
from treadle.core.opaque import Opaque as Opaque
from treadle.core.out import call_with_out
from treadle.core.precision import with_precision, without_autocast
from treadle.core.routines import by_routine
from treadle.core.state import TensorState, wrap

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(eq=False, slots=True)
class Entry:
    """A recorded function, and what the recorder must know before it has seen it run."""

    function: Callable[..., Any]
    only_moves: bool = False  # It views or copies, which NumPy does well at any size.
    writes: bool = False  # It changes its first operand.
    draws: bool = False  # It uses the default generator.
    is_long: bool = False  # It is so many primitives that it is worth compiling by itself.
    makes_leaf: bool = False  # It can make its operand a leaf that requires grad.
    may_lead: bool = False  # It repeats even where the calls before it do not.
    ends: bool = False  # It ends its stretch.
    floats_vary: bool = False  # Its floats are inputs of a program from the start.
    takes_sizes: bool = False  # Its integer arguments may be sizes that vary; see `core.sizes`.
    is_often_caught: bool = False  # Programs try it and catch its error, which so must not be late.
    edits_trace: bool = False  # It exists only while deferred, and takes the trace first.


# A call with one of these traits has effects that a routine lacks, or is worth compiling.
_WITHOUT_ROUTINES = "draws", "is_long", "makes_leaf", "may_lead", "ends", "edits_trace"


def recorded(
    *, short: Callable[..., Any] | None = None, **traits: bool
) -> Callable[[Function], Function]:
    """Makes each call of a function one entry of the record. The traits are those of `Entry`.

    `short` is a quicker way to the same result for small tensors that are at hand. It takes the
    positional arguments, of which a second one may have come as `dim=`, and returns
    `NotImplemented` for all other cases. Without one, small calls that repeat get `routines`.
    """

    def decorate(function: Function) -> Function:
        function = with_precision(function)
        entry = Entry(function, **traits)

        takes_dim = [*inspect.signature(function).parameters][1:2] == ["dim"] if short else False
        lacks_routines = any(map(traits.get, _WITHOUT_ROUTINES))

        def call(*args: Any, **kwargs: Any) -> Any:
            if kwargs and "out" in kwargs:
                return without_autocast(call_with_out, wrapper, args, kwargs)
            recorder = context.recorder
            if short is not None and (recorder is None or not recorder.records_all):
                is_dim = kwargs and takes_dim and len(args) == len(kwargs) == 1 and "dim" in kwargs
                if is_dim or not kwargs:
                    result = short(*args, *kwargs.values())
                    if result is not NotImplemented:
                        return result
            if recorder is None:
                return function(*args, **kwargs)
            # Calls to be deferred have no time to lose. Most have a shortcut, or else a weight.
            if not (
                recorder.records_all
                or entry in recorder.stretch.shortcuts
                or lacks_routines
                or (len(args) > 1 and getattr(args[1], "_requires_grad", False))
            ):
                result = by_routine(entry, args, kwargs)
                if result is not NotImplemented:
                    return result
            return recorder.call(entry, args, kwargs)

        wrapper: Any = functools.wraps(function)(call)
        wrapper.entry = entry
        return cast(Function, wrapper)

    return decorate


def with_routines(function: Function) -> Function:
    """Gives `routines` to a part of a recorded function, where no gradient passes through the part.

    The part must only compute from its arguments, and its results must have memory of their own.
    """
    entry = Entry(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if context.executor is context.numpy and context.recorder is None:
            result = by_routine(entry, tuple(map(_values_of, args)), kwargs)
            if result is not NotImplemented:
                return result
        return function(*args, **kwargs)

    return cast(Function, call)


def _values_of(x: Any) -> Any:
    """A plain tensor on the memory of `x`, if `x` is a tensor of which only the values matter."""
    if not isinstance(x, TensorState) or x._storage.stretch.is_deferred:
        return x
    has_gradient = x._requires_grad or x._base is not None
    return x if has_gradient and context.grad_enabled else wrap(x._data)


def unrecorded(function: Function) -> Function:
    """The function behind a recorded one, for a caller that is recorded itself."""
    entry = getattr(function, "entry", None)
    return function if entry is None else entry.function


def note_effect(cause: str) -> None:
    """Tells a compiled function that it did something which only its Python can do again."""
    if (recorder := context.recorder) is not None:
        recorder.note_effect(cause)


def note_size(size: int) -> None:
    """Tells a compiled function of a size that tensors' values have decided, and so will vary."""
    if (recorder := context.recorder) is not None:
        recorder.note_size(size)


def members(owner: object, names: tuple[str, ...]) -> list[Any]:
    """The attributes of `owner` that have these names.

    Use it for names that are computed. A compiled function sees which ones it is given, whereas
    after `getattr` it must run its Python on every call.
    """
    return list(map(getattr, itertools.repeat(owner), names))


def is_compiling() -> bool:
    """Whether a compiled function is running, where a read would prevent skipping."""
    return context.recorder is not None and context.recorder.records_all
