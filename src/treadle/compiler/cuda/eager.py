"""Eager operations on the GPU: each is a program of one primitive, kept for its types."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.compiler.cuda import dlpack
from treadle.compiler.cuda.driver import Allocation
from treadle.compiler.cuda.program import Program, Runtime
from treadle.compiler.graph import Graph, Input, Node, Strided
from treadle.core.devices import CPU, CUDA, Array, Device, DeviceArray, device_of, layout_of
from treadle.core.memory import address
from treadle.core.primitives import (
    Cast,
    Combine,
    Primitive,
    Require,
    Scatter,
    Shape,
    TensorType,
    Transfer,
    Update,
    View,
)

MOST_PROGRAMS = 4096

# NumPy can lay an array anywhere in this. It starts at one, since a null buffer means none.
_ALL_MEMORY: Any = (ctypes.c_char * (sys.maxsize - 1)).from_address(1)


class _Operand(NamedTuple):
    """All that a program depends on of an array. `view` is None if that is C-contiguous."""

    type: TensorType
    view: Strided | None
    device: Device

    @staticmethod
    def of(array: Array) -> _Operand:
        layout, view = layout_of(array), None
        if not layout.flags.c_contiguous:
            view = Strided(layout.shape, tuple(step // layout.itemsize for step in layout.strides))
        return _Operand(TensorType(layout.shape, layout.dtype), view, device_of(array))

    def memory(self, position: int) -> Node:
        """The graph's input for the memory that the array spans."""
        shape = self.type.shape if self.view is None else (self.view.span,)
        return Node(Input(position, TensorType(shape, self.type.dtype), device=self.device))

    def values(self, memory: Node) -> Node:
        """The node for the array itself, given that of its memory."""
        return memory if self.view is None else Node(self.view, (memory,))

    def start(self, array: Array) -> int:
        """The lowest address of the array, whose strides may be negative."""
        first = 0 if self.view is None else self.view.first
        return address(layout_of(array)) - first * self.type.dtype.itemsize


class EagerBackend(Runtime):
    """The GPU's implementation of `devices.Backend`."""

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> DeviceArray:
        return _array(self.gpu.allocate(math.prod(shape) * dtype.itemsize), shape, dtype)

    def run(self, primitive: Primitive, operands: Sequence[Array]) -> Array:
        if isinstance(primitive, View):
            assert isinstance(operands[0], DeviceArray)
            return operands[0].viewed(primitive)
        if isinstance(primitive, Transfer):
            (x,) = operands
            if isinstance(x, DeviceArray) and primitive.device is CPU:
                return self.read(x)
            if isinstance(x, np.ndarray) and (x.size == 1 or any(x.strides)):
                x = np.asarray(x, order="C")
                return _array(self.gpu.upload(address(x), x.nbytes), x.shape, x.dtype)
        kinds = tuple(map(_Operand.of, operands))
        program, type_ = _program_for(primitive, kinds)
        results = [] if type_ is None else [self.empty(*type_)]
        self._launch(program, kinds, operands, results)
        return results[0] if results else np.array(True)

    def write(self, target: DeviceArray, value: Array) -> None:
        self._edit(None, target, value)

    def scatter(self, scatter: Scatter, table: DeviceArray, index: Array, values: Array) -> None:
        self._edit(scatter, table, index, values)

    def read(self, array: DeviceArray) -> np.ndarray:
        packed = array if array.layout.flags.c_contiguous else self._copy(array)
        return self.wait(address(layout_of(packed)), np.empty(array.shape, array.dtype))

    def to_dlpack(self, array: DeviceArray, **options: Any) -> Any:
        if self.unchecked:  # The other library would not know that a check has failed.
            self.wait()
        source = self._copy(array) if options.pop("copy", None) else array
        assert isinstance(source, DeviceArray)
        return dlpack.export(self.gpu, source, **options)

    def from_dlpack(self, producer: Any) -> DeviceArray:
        return dlpack.adopt(producer)

    def _copy(self, array: Array) -> Array:
        return self.run(Cast(array.dtype), [array])

    def _edit(self, scatter: Scatter | None, target: DeviceArray, *sources: Array) -> None:
        """Overwrites `target`, or scatters into it.

        A source that may overlap it is copied first, since an input that is stored to must overlap
        no other.
        """
        apart = [
            self._copy(x) if np.may_share_memory(layout_of(x), target.layout) else x
            for x in sources
        ]
        kinds = tuple(map(_Operand.of, (target, *apart)))
        self._launch(_in_place_program(scatter, kinds), kinds, [target, *apart], [])

    def _launch(
        self,
        program: Program,
        kinds: Sequence[_Operand],
        operands: Sequence[Array],
        results: Sequence[DeviceArray],
    ) -> None:
        starts = [*map(_Operand.start, kinds, operands), *(address(x.layout) for x in results)]
        with self.lock:
            program.addresses[: len(starts)] = starts
            program.run()


def _array(allocation: Allocation, shape: Shape, dtype: np.dtype[Any]) -> DeviceArray:
    return DeviceArray(np.ndarray(shape, dtype, _ALL_MEMORY, allocation.address - 1), allocation)


@functools.lru_cache(MOST_PROGRAMS)
def _program_for(
    primitive: Primitive, operands: tuple[_Operand, ...]
) -> tuple[Program, TensorType | None]:
    """The program for one primitive on such operands, and its result's type. A check has none."""
    memories = [operand.memory(position) for position, operand in enumerate(operands)]
    node = Node(primitive, tuple(map(_Operand.values, operands, memories)))
    inputs = tuple(memory.type for memory in memories)
    if isinstance(primitive, Require):
        return Program(Graph(inputs, (), {}, (node,))), None
    return Program(Graph(inputs, (node,), {}, ())), node.type


@functools.lru_cache(MOST_PROGRAMS)
def _in_place_program(scatter: Scatter | None, operands: tuple[_Operand, ...]) -> Program:
    """The program that overwrites the first operand with the second, or else scatters into it."""
    memories = [operand.memory(position) for position, operand in enumerate(operands)]
    values = tuple(map(_Operand.values, operands, memories))
    new = Node(Transfer(device=CUDA), values[1:]) if scatter is None else Node(scatter, values)
    if (view := operands[0].view) is not None:
        new = Node(Update(view, Combine.SET), (memories[0], new))
    return Program(Graph(tuple(memory.type for memory in memories), (), {0: new}, ()))
