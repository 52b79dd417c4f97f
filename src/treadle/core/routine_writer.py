"""Writes a call's routine: a Python function that evaluates its primitives on NumPy's arrays.

The recorded function runs once on stand-ins, which have layouts but no values. What depends on no
operand, such as the mask of `triu`, is computed here. A routine evaluates the same primitives as
the function does, so their results agree to the last bit.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from treadle.core.devices import CPU, CUDA
from treadle.core.execution import NotDeferrable, context, executed_by
from treadle.core.primitives import Constant, Placed, Primitive, Scatter, TensorType, View
from treadle.core.short import view_of
from treadle.core.state import TensorState, note_edit, wrap
from treadle.core.trees import map_tensors
from treadle.core.versions import has_own_version

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

# It takes a call's tensors, and gives its result, or `NotImplemented` having changed nothing.
Routine = Callable[..., Any]

MOST_STEPS = 256
LARGEST_RESULT = 1 << 16  # Elements. A routine frees nothing until it ends, and would gain little.
MOST_CACHED_SOURCES = 1024


def write_routine(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Routine | None, int]:
    """The routine of a call on plain tensors, and the size in bytes of the constants that it holds.

    There is none if the function reads a value, warns, raises, or gives an unusual result.
    """
    tracer = _Tracer()
    try:
        args, kwargs = map_tensors(tracer.stand_in, (args, kwargs))
        writer = _Writer(tracer, executed_by(tracer, function, *args, **kwargs))
    except (NotDeferrable, Exception):  # The real call raises the error that the user is to see.
        return None, 0
    return writer.routine(), writer.held_bytes


class _Value:
    """The `Data` of a stand-in. `owner` is the value whose memory it views, or itself."""

    __slots__ = ("_viewed", "dtype", "layout", "name", "shape", "size")

    device = CPU

    def __init__(self, name: str, layout: np.ndarray, viewed: _Value | None = None) -> None:
        self.name, self.layout, self._viewed = name, layout, viewed
        self.shape, self.dtype, self.size = layout.shape, layout.dtype, layout.size

    @property
    def owner(self) -> _Value:
        return self if self._viewed is None else self._viewed.owner


class _Step(NamedTuple):
    function: Callable[..., Any]
    operands: list[_Value]
    result: _Value | None  # None for a write to the first operand.


class _Tracer:
    """An `Executor` that lists the steps of a routine."""

    def __init__(self) -> None:
        self.operands: list[Tensor] = []
        self.steps: list[_Step] = []
        self.written: set[_Value] = set()  # The owners of the memory that the steps write to.
        self.has_changed_operand = False

    def stand_in(self, tensor: Tensor) -> Tensor:
        self.operands.append(wrap(_Value(f"x{len(self.operands)}._data", tensor._data)))
        return self.operands[-1]

    def run(self, primitive: Primitive, operands: Sequence[Tensor]) -> _Value:
        values = _values(operands)
        layouts = [value.layout for value in values]
        is_elsewhere = isinstance(primitive, Placed) and primitive.device is CUDA
        if is_elsewhere or primitive.has_effect or primitive.counts_its_runs:
            raise NotDeferrable("a primitive that is more than a NumPy function")
        if isinstance(primitive, View):
            layout, viewed = primitive.evaluate(*layouts), values[0]
        else:
            type_ = primitive.infer(*[TensorType(x.shape, x.dtype) for x in values])
            if type_.size > LARGEST_RESULT:
                raise NotDeferrable("a large result")
            layout, viewed = np.empty(*type_), None
        result = _Value(f"v{len(self.steps)}", layout, viewed)
        self._add(_Step(primitive.evaluator(layout, *layouts), values, result))
        return result

    def constant(self, array: np.ndarray) -> _Value:
        return self.run(Constant(array), ())

    def write(self, target: Tensor, value: Tensor) -> None:
        self._add_write(_overwrite, target, value)

    def scatter(self, scatter: Scatter, table: Tensor, index: Tensor, values: Tensor) -> None:
        self._add_write(scatter.update, table, index, values)

    def _add_write(self, function: Callable[..., None], *operands: Tensor) -> None:
        values = _values(operands)
        owner = values[0].owner
        # A stand-in has no path, so `write` does not look for elements that share one place.
        if has_own_version(operands[0]) or 0 in owner.layout.strides:
            raise NotDeferrable("a write that needs more checks")
        self._add(_Step(function, values, None))
        self.written.add(owner)
        self.has_changed_operand = any(x._data is owner for x in self.operands)

    def _add(self, step: _Step) -> None:
        # An operand's edit is noted at the end, so no step that may fail can come after it.
        if self.has_changed_operand or len(self.steps) == MOST_STEPS:
            raise NotDeferrable("too many steps, or one after an edit")
        self.steps.append(step)

    def layout(self, tensor: Tensor) -> np.ndarray:
        return _values([tensor])[0].layout

    def is_iota(self, tensor: Tensor) -> bool:
        return False

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotDeferrable("a read, a gradient or a warning")

    read = note_gradient_rule = warn = _refuse


def _values(tensors: Sequence[Tensor]) -> list[_Value]:
    values = [tensor._data for tensor in tensors]
    if not all(type(value) is _Value for value in values):
        raise NotDeferrable("a tensor that is not among the call's arguments")
    return values


def _overwrite(target: np.ndarray, value: np.ndarray) -> None:
    target[...] = value


class _Writer:
    """Turns a tracer's steps, and the result that they led to, into the source of a routine.

    The source names its functions and constants `c0`, `c1` and so on, and states no size. So calls
    of any size share its bytecode.
    """

    def __init__(self, tracer: _Tracer, result: Any) -> None:
        self.held_bytes = 0
        self._operands = {x._storage: (f"x{i}", x) for i, x in enumerate(tracer.operands)}
        self._constants: list[Any] = []
        self._known: dict[_Value, np.ndarray] = {}
        self._returned: set[_Value] = set()
        self._lines: list[str] = []

        returned = self._result(result)
        edited = [name for name, x in self._operands.values() if x._data in tracer.written]
        for name in edited:  # The function was not run on operands that share their memory.
            for other, _ in self._operands.values():
                if other != name:
                    self._lines.append(
                        f"if {other}._storage is {name}._storage: return NotImplemented"
                    )
        for step in tracer.steps:
            self._step(step, tracer.written)
        self._lines += [*(f"note_edit({name})" for name in edited), f"return {returned}"]

    def routine(self) -> Routine:
        constants = ", ".join(f"c{i}" for i in range(len(self._constants)))
        operands = ", ".join(name for name, _ in self._operands.values())
        body = "".join(f"        {line}\n" for line in self._lines)
        source = f"def bind({constants}):\n    def routine({operands}):\n{body}    return routine"
        return _compiled(source)(*self._constants)

    def _step(self, step: _Step, written: set[_Value]) -> None:
        """Writes a step's line, unless its result is the same each time and can be shared."""
        function, operands, result = step
        is_shared = result and result.owner not in written and result.owner not in self._returned
        if result and is_shared and all(x in self._known for x in operands):
            self._known[result] = context.numpy.quietly(function, *map(self._known.get, operands))
        else:
            if result and not operands:  # It may copy an array that it holds.
                self.held_bytes += result.layout.nbytes
            call = f"{self._constant(function)}({', '.join(map(self._name, operands))})"
            self._lines.append(call if result is None else f"{result.name} = {call}")

    def _name(self, value: _Value) -> str:
        if value not in self._known:
            return value.name
        self.held_bytes += value.owner.layout.nbytes
        return self._constant(self._known[value])

    def _constant(self, value: Any) -> str:
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def _result(self, result: Any) -> str:
        """The expression for a result: None, a tensor, or a tuple of those."""
        if result is None:
            return "None"
        if isinstance(result, tuple):
            items = "".join(f"{self._result(item)}, " for item in result)
            return f"new_tuple({self._constant(type(result))}, ({items}))"
        if type(result) is not TensorState._concrete or result._requires_grad:
            raise NotDeferrable("a result that is not a plain tensor")
        (value,) = _values([result])
        if result._storage in self._operands:
            name, operand = self._operands[result._storage]
            if result is operand:
                return name
            base = operand if context.grad_enabled else None
            if result._base is not base or has_own_version(result) or not result._path:
                raise NotDeferrable("a view that is detached from its operand")
            return f"view_of({name}, {value.name}, {self._constant(result._path)})"
        is_whole = value.layout.flags.c_contiguous and value.size == value.owner.size
        if not is_whole or value.owner in self._returned:
            raise NotDeferrable("a result that does not have its memory to itself")
        self._returned.add(value.owner)
        return f"wrap({value.name})"


@functools.lru_cache(MOST_CACHED_SOURCES)
def _compiled(source: str) -> Callable[..., Routine]:
    names: dict[str, Any] = {
        "new_tuple": tuple.__new__,
        "note_edit": note_edit,
        "view_of": view_of,
        "wrap": wrap,
    }
    exec(compile(source, "<routine>", "exec"), names)
    return names["bind"]
