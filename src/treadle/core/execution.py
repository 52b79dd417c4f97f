"""Who carries out a thread's calls: a recorder for public ones, an executor for primitives."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from treadle.core import devices
from treadle.core.devices import CPU, CUDA, DeviceArray, device_of
from treadle.core.primitives import Gather, Placed, Primitive, Scatter, View
from treadle.core.source import warn_user
from treadle.core.stretch import StretchState, finish_changes

if TYPE_CHECKING:
    from treadle.core.backward import Edges
    from treadle.core.primitives import Pullbacks
    from treadle.core.random import Generator
    from treadle.core.recording import Entry
    from treadle.core.state import Backward, Data
    from treadle.core.tensor import Tensor


class NotDeferrable(BaseException):
    """A call cannot run on placeholders. No `except Exception` on the way may catch this."""


class Executor(Protocol):
    def run(self, primitive: Primitive, operands: Sequence[Tensor]) -> Data:
        """The result of a primitive."""

    def constant(self, array: np.ndarray) -> Data:
        """The same as running `Constant(array)`, which takes too long for each `x + 1`."""

    def write(self, target: Tensor, value: Tensor) -> None:
        """Overwrites `target`, and so its aliases, with a `value` of the same type."""

    def scatter(self, scatter: Scatter, table: Tensor, index: Tensor, values: Tensor) -> None:
        """Scatters into `table` itself."""

    def read(self, tensor: Tensor, purpose: str) -> np.ndarray:
        """The values, for Python to look at. `purpose` names the user's call."""

    def layout(self, tensor: Tensor) -> np.ndarray:
        """An array with the tensor's shape and strides. Its elements must not be touched."""

    def is_iota(self, tensor: Tensor) -> bool:
        """Whether its elements are known to be 0, 1, 2 and so on, without looking at them."""

    def note_gradient_rule(
        self, vjp: Callable[..., Pullbacks], result: Tensor, saved: Tensor, *operands: Tensor
    ) -> None:
        """Learns that `vjp(saved, *operands)` made the pullbacks of `result`."""

    def warn(self, message: str) -> None:
        """Gives a `UserWarning` at the user's line."""


class Recorder(Protocol):
    """Keeps the record of one thread's public calls. It is `compiler.capture.recorder`."""

    records_all: bool  # Whether a compiled function is running.
    journal: Any  # If not None, it is told of each use of `.grad`.

    @property
    def stretch(self) -> StretchState: ...

    def call(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        """Records a call, or makes it at once."""

    def note_effect(self, cause: str) -> None: ...

    def note_size(self, size: int) -> None: ...

    def note_backward_through(self, node: Backward) -> None: ...

    def graph_edges(self, outputs: Sequence[Tensor]) -> Edges | None:
        """Where the autograd graph of the open stretch ends, if it made all of `outputs`."""

    def seal(self) -> None:
        """Gives the results of the open stretch real autograd nodes."""

    def attach(self, tensor: Tensor, node: Backward) -> None:
        """Makes `node` the `grad_fn` of a tensor that the open stretch uses."""


class NumpyExecutor:
    """Carries out each primitive at once: in NumPy, unless it belongs on the GPU."""

    def __init__(self) -> None:
        # NumPy keeps its warning state in a context variable. Entering a context that has it
        # switched off costs a twentieth of `np.errstate`.
        quiet = contextvars.Context()
        quiet.run(np.seterr, all="ignore")
        self.quietly = quiet.run

    def run(self, primitive: Primitive, operands: Sequence[Tensor]) -> Data:
        arrays = []
        for operand in operands:
            if operand._storage.stretch.is_deferred and not (
                isinstance(primitive, View) and type(operand._data) is np.ndarray
            ):
                finish_changes(operand, "a call that runs at once")
            arrays.append(operand._data)
        if devices.backend is not None and involves_gpu(primitive, operands):
            return devices.backend.run(primitive, arrays)
        return self.quietly(primitive.evaluate, *arrays)

    def constant(self, array: np.ndarray) -> Data:
        return array

    def write(self, target: Tensor, value: Tensor) -> None:
        self._before_writing(target, value)
        target._data[...] = value._data

    def scatter(self, scatter: Scatter, table: Tensor, index: Tensor, values: Tensor) -> None:
        self._before_writing(table, index, values)
        if table.is_cuda:
            devices.gpu().scatter(scatter, table._data, index._data, values._data)
        else:
            self.quietly(scatter.update, *[np.asarray(x._data) for x in (table, index, values)])

    def _before_writing(self, target: Tensor, *sources: Tensor) -> None:
        cause = "a write that runs at once"
        if target._storage.stretch.is_deferred:
            target._storage.stretch.end(cause)
        for source in sources:
            if source._storage.stretch.is_deferred:
                finish_changes(source, cause)

    def read(self, tensor: Tensor, purpose: str) -> np.ndarray:
        if (recorder := context.recorder) is not None and recorder.records_all:
            recorder.note_effect(purpose)
        finish_changes(tensor, purpose)
        data = tensor._data
        return devices.gpu().read(data) if type(data) is DeviceArray else np.asarray(data)

    def layout(self, tensor: Tensor) -> np.ndarray:
        data = tensor._data
        return data if type(data) is np.ndarray else data.layout

    def is_iota(self, tensor: Tensor) -> bool:
        return False

    def note_gradient_rule(
        self, vjp: Callable[..., Pullbacks], result: Tensor, saved: Tensor, *operands: Tensor
    ) -> None:
        pass

    def warn(self, message: str) -> None:
        warn_user(message)


def involves_gpu(primitive: Primitive, operands: Sequence[Tensor]) -> bool:
    """Whether the primitive runs on the GPU.

    If it does, only single numbers and indices may come from the CPU, as in PyTorch.
    """
    on_cpu = [i for i, operand in enumerate(operands) if device_of(operand._data) is CPU]
    if isinstance(primitive, Placed):
        return primitive.device is CUDA or len(on_cpu) < len(operands)
    if len(on_cpu) == len(operands):
        return False
    for position in on_cpu:
        layout = context.executor.layout(operands[position])
        is_index = position == 1 and isinstance(primitive, Gather | Scatter)
        if not is_index and any(n > 1 and step for n, step in zip(layout.shape, layout.strides)):
            raise RuntimeError(
                f"{type(primitive).__name__}: expected all tensors to be on the same device, but "
                f"found {CUDA} and a {layout.dtype}{list(layout.shape)} on cpu; move it with to()"
            )
    return True


class Context(threading.local):
    """The state of one thread."""

    new_recorder: Callable[[], Recorder | None] = staticmethod(lambda: None)  # Set from above.

    def __init__(self) -> None:
        self.numpy = NumpyExecutor()
        self.executor: Executor = self.numpy
        self.recorder = self.new_recorder()  # None within a recorded call.
        self.generator: Generator | None = None  # Stands in for the default one in a trace.
        self.grad_enabled = True
        self.autocast = False
        self.detects_anomalies = False


context = Context()


def at_once(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function, and records none of the calls that it makes."""
    recorder = context.recorder
    try:
        context.recorder = None
        return function(*args, **kwargs)
    finally:
        context.recorder = recorder


def executed_by(executor: Executor, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Like `at_once`, with the function's primitives going to this executor."""
    outer = context.executor
    try:
        context.executor = executor
        return at_once(function, *args, **kwargs)
    finally:
        context.executor = outer
