"""Where a tensor lives: on the CPU, or on one GPU, whose back end a layer above provides."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from treadle.core.primitives import Primitive, Scatter, Shape, View

_TYPES = ("cpu", "cuda", "mps", "xpu", "meta")


@dataclass(frozen=True, init=False, repr=False)
class Device:
    """Where a tensor is, made from a name such as `"cpu"`, `"cuda"` or `"cuda:0"`."""

    type: str
    index: int | None

    def __init__(self, type: DeviceLike, index: int | None = None) -> None:
        name, _, number = (f"cuda:{type}" if isinstance(type, int) else str(type)).partition(":")
        if name not in _TYPES or (number and (index is not None or not number.isdigit())):
            raise RuntimeError(f"device: expected a name such as 'cpu' or 'cuda:0', got {type!r}")
        object.__setattr__(self, "type", name)
        object.__setattr__(self, "index", int(number) if number else index)

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        index = "" if self.index is None else f", index={self.index}"
        return f"device(type={self.type!r}{index})"


DeviceLike: TypeAlias = Device | str | int

# A tensor's device is one of these very objects. The GPU gets its real index when it starts.
CPU, CUDA = Device("cpu"), Device("cuda", 0)
DLPACK_CPU, DLPACK_CUDA = 1, 2


class OutOfMemoryError(RuntimeError):
    """The GPU has no room. The call that raises this has changed nothing."""


class DeviceArray:
    """A tensor's values in the GPU's memory, which `owner` keeps allocated.

    `layout` is a NumPy array at the same address, so views, strides and overlap are worked out as
    on the CPU. Its elements must not be touched.
    """

    __slots__ = ("dtype", "layout", "owner", "shape", "size")

    device = CUDA
    strides = None  # Code that checks an array's strides will never take this for host memory.

    def __init__(self, layout: np.ndarray, owner: object) -> None:
        self.layout, self.owner = layout, owner
        self.shape, self.dtype, self.size = layout.shape, layout.dtype, layout.size

    def viewed(self, view: View) -> DeviceArray:
        return DeviceArray(view.evaluate(self.layout), self)

    def __setitem__(self, everything: EllipsisType, value: Array) -> None:
        gpu().write(self, value)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"a tensor on {CUDA} is not a NumPy array; copy it with tensor.cpu() first")


Array: TypeAlias = np.ndarray | DeviceArray


class Backend(Protocol):
    """What eager code needs of a GPU. Only `read` waits for it."""

    index: int

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> DeviceArray: ...

    def run(self, primitive: Primitive, operands: Sequence[Array]) -> Array: ...

    def write(self, target: DeviceArray, value: Array) -> None: ...

    def scatter(
        self, scatter: Scatter, table: DeviceArray, index: Array, values: Array
    ) -> None: ...

    def read(self, array: DeviceArray) -> np.ndarray: ...

    def to_dlpack(self, array: DeviceArray, **options: Any) -> Any: ...

    def from_dlpack(self, producer: Any) -> DeviceArray: ...


start_backend: Callable[[int | None], Backend]  # The layer above puts this here.
backend: Backend | None = None  # Until a program names the GPU, no operation need look for it.
if_unrepeatable = "allow"  # Or "warn" or "raise", before what may round differently each run.
_starting = threading.Lock()


def gpu(index: int | None = None) -> Backend:
    """The process's GPU. The first call chooses it, by `index` or else by the process's rank."""
    global backend
    if backend is None:
        with _starting:
            backend = backend or start_backend(index)  # noqa: F821
            object.__setattr__(CUDA, "index", backend.index)
    return backend


def resolve(name: str, device: DeviceLike | None) -> Device:
    """`CPU` or `CUDA`, or an error that names the user's call and says why it is neither."""
    if device is None or device == "cpu" if type(device) is not Device else device.type == "cpu":
        return CPU
    if (named := Device(device)).type == "cpu":  # type: ignore[arg-type]
        return CPU
    unavailable = f"{name}: device '{named}' is not available"
    if named.type != "cuda":
        raise RuntimeError(f"{unavailable}; use 'cpu' or 'cuda'")
    try:
        gpu(named.index)
    except RuntimeError as error:
        raise RuntimeError(f"{unavailable}: {error}") from None
    if named.index not in (None, CUDA.index):
        raise RuntimeError(f"{unavailable}; a process keeps to its first GPU, here {CUDA}")
    return CUDA


def device_of(data: Any) -> Device:
    return CUDA if data.device is CUDA else CPU  # NumPy calls its own "cpu".


def layout_of(array: Array) -> np.ndarray:
    return array.layout if type(array) is DeviceArray else np.asarray(array)


def get_default_device() -> Device:
    """The device of a tensor that is made without one, which is always the CPU."""
    return CPU


def set_default_device(device: DeviceLike | None) -> None:
    """Accepts only the CPU. To use a GPU, pass `device="cuda"` or call `to("cuda")`."""
    if resolve("set_default_device", device) is not CPU:
        raise NotImplementedError("set_default_device: the default is 'cpu'; pass device='cuda'")
