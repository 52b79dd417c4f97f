"""Moves values between PyTorch's tensors and treadle's.

A deferred call never reads memory that PyTorch owns: it reads a `Copy`. So the program may change
that memory by any means and from any thread, and the adapter need not watch for it. Only a call
that is finished before the program goes on, such as an optimizer's step, may `borrow` memory.

The functions here call PyTorch, so they must run under `unseen`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Sequence
from operator import add, attrgetter, gt
from typing import Any

import numpy as np
import torch

from treadle.core.execution import context
from treadle.core.memory import ALIGNED_FROM, CACHE_LINE
from treadle.core.state import Storage, tick, wrap
from treadle.core.stretch import NO_STRETCH, finish_uses
from treadle.core.tensor import Tensor
from treadle.core.versions import has_own_version
from treadle.nn import Parameter

_NAMES = ("float32", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")
DTYPES: dict[np.dtype[Any], torch.dtype] = {np.dtype(x): getattr(torch, x) for x in _NAMES}
_NUMPY_DTYPES = {theirs: ours for ours, theirs in DTYPES.items()}

_BORROWED_DTYPES = (torch.float32, torch.float64)

MOST_COPIED_BYTES = 32 << 20
_IMAGE_AXES = 3  # The fewest that a convolution may take for `channels_last`.

# In a `with` block of this, no mode or subclass sees PyTorch's calls.
unseen: Any = torch._C.DisableTorchFunction
seen: Any = torch._C._EnableTorchFunction

CHANGE = "a change that PyTorch made"


class Declined(Exception):
    """A call must run in PyTorch. The message says why."""


class Copy(Storage):
    """A copy of a PyTorch tensor's elements. `alias` is on the original, and shares its version."""

    __slots__ = (
        "__weakref__",
        "_address",
        "_bytes",
        "_original",
        "_start",
        "alias",
        "is_permuted",
        "used_in_pass",
        "version",
    )

    def __init__(self, real: torch.Tensor) -> None:
        dtype, size = _numpy_dtype(real), real.nbytes
        if size > MOST_COPIED_BYTES:
            raise Declined("a large operand")
        self.alias, self.version, self.used_in_pass = real.detach(), real._version, -1
        dense = real if real.is_contiguous() else self.alias.contiguous()
        self._original = _bytes_of(dense)  # It may be read only while `alias` is at `_address`.
        self._address = real.data_ptr() if dense is real else None
        shape = real.shape
        may_be_permuted = dense is not real or len(shape) >= _IMAGE_AXES
        self.is_permuted = may_be_permuted and is_permuted(shape, real.stride())
        if size < ALIGNED_FROM:
            self._bytes, self._start = bytearray(self._original), 0
        else:
            self._bytes = bytearray(size + CACHE_LINE)
            self._start = -ctypes.addressof(ctypes.c_char.from_buffer(self._bytes)) % CACHE_LINE
            memoryview(self._bytes)[self._start : self._start + size] = self._original
        self.root = np.ndarray(shape, dtype, self._bytes, self._start)
        self.written_at = self.edited_at = 0
        self.is_exposed, self.stretch = False, NO_STRETCH

    def follow(self) -> None:
        """Takes over any change to the original, after finishing the calls that read the copy."""
        alias, original = self.alias, self._original
        if alias._version != self.version:
            if self.stretch.is_open:
                self.stretch.end(CHANGE)
            self.version = alias._version
            self.written_at = self.edited_at = tick()
        if alias.data_ptr() != self._address:
            dense = alias.contiguous()
            original = _bytes_of(dense)
        if not self._bytes.startswith(original, self._start):  # This is `memcmp`.
            if self.stretch.is_open:
                self.stretch.end(CHANGE)
            memoryview(self._bytes)[self._start : self._start + len(original)] = original


class IdleCopy(Copy):
    """One that no call has read lately. It follows its original when a backward pass checks it."""

    __slots__ = ()

    @property
    def edited_at(self) -> int:
        with unseen(), contextlib.suppress(Declined):
            if not self.stretch.is_open:
                self.follow()
            if self.alias._version != self.version:
                return tick()
        return int(_edited_at.__get__(self))

    @edited_at.setter
    def edited_at(self, time: int) -> None:
        _edited_at.__set__(self, time)


_edited_at = vars(Storage)["edited_at"]


def is_permuted(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the axes lie in memory in another order than their own.

    An image of one channel or one pixel is contiguous, yet PyTorch may take it for `channels_last`.
    """
    if len(shape) >= _IMAGE_AXES and 0 < strides[1] < shape[2] * strides[2]:
        return True
    steps = [step for step, size in zip(strides, shape) if step and size > 1]
    return any(map(gt, steps[1:], steps))


def _bytes_of(dense: torch.Tensor) -> memoryview:
    """Its memory, without marking it as shared with NumPy. The caller must hold the tensor."""
    address, size = dense.data_ptr(), dense.nbytes
    if size and not address:
        raise Declined("a tensor whose memory was freed")
    return _memory_at(address, size, _READ_ONLY)


_READ_ONLY, _WRITABLE = 0x100, 0x200
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def _numpy_dtype(real: torch.Tensor) -> np.dtype[Any]:
    if (dtype := _NUMPY_DTYPES.get(real.dtype)) is None:
        raise Declined(f"a tensor of {real.dtype}")
    if not real.is_cpu or real.layout is not torch.strided or real.is_nested:
        raise Declined("a tensor that is sparse, nested or on another device")
    if (
        real.is_inference()
        or real.is_neg()
        or torch._C._functorch.is_functorch_wrapped_tensor(real)
    ):
        raise Declined("a tensor from inference mode or from a transform")
    return dtype


def borrow(tensors: list[Any]) -> list[Tensor]:
    """treadle's tensors on these very elements. Call `give_back` before the program goes on."""
    if not _ORDINARY.issuperset(map(type, tensors)):
        raise Declined("a tensor of a subclass, or state that is not a tensor")
    try:
        addresses = tuple(map(_Tensor.data_ptr, tensors))
    except RuntimeError:
        raise Declined("a tensor that is sparse") from None
    if (
        not all(map(_Tensor.is_contiguous, tensors))
        or not all(map(_is_cpu, tensors))
        or any(map(_Tensor.is_neg, tensors))
        or any(map(_is_nested, tensors))
    ):
        raise Declined("a tensor that is not contiguous, or is on another device")
    return _tensors_at(addresses, tuple(map(_shape, tensors)), tuple(map(_dtype, tensors)))


def give_back(values: list[Tensor], tensors: list[Any], cause: str) -> None:
    """Finishes the call that took these borrowed `values` of `tensors`."""
    for value in values:
        if (stretch := value._storage.stretch).is_open:
            if stretch.is_deferred:  # Should Ctrl-C put it off, the memory must last.
                stretch.kept.append(tensors)  # type: ignore[attr-defined]
            stretch.end(cause)


_Tensor = torch.Tensor
_ORDINARY = frozenset({torch.Tensor, torch.nn.Parameter})
_dtype, _is_cpu, _is_nested, _shape = map(attrgetter, ("dtype", "is_cpu", "is_nested", "shape"))
_nbytes = attrgetter("_data.nbytes")


@functools.lru_cache(64)
def _tensors_at(addresses: Sequence[int], shapes: Sequence[Any], dtypes: Sequence[Any]) -> Any:
    """The recorder takes tensors on different storages to be on different memory."""
    values = list(map(_tensor_at, addresses, shapes, dtypes))
    check_apart(addresses, tuple(map(_nbytes, values)))
    return values


@functools.lru_cache(1024)
def check_apart(addresses: Sequence[int], sizes: Sequence[int]) -> None:
    """Declines if any of these blocks of memory overlap, or if one has been freed."""
    starts, ends = sorted(addresses), sorted(map(add, addresses, sizes))
    if not starts[0] or any(map(gt, ends, starts[1:])):
        raise Declined("tensors that share memory, or have none")


@functools.lru_cache(4096)
def _tensor_at(address: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    if dtype not in _BORROWED_DTYPES or not address or not shape.numel():
        raise Declined(f"a tensor of {dtype}" if address else "an empty tensor")
    memory = _memory_at(address, shape.numel() * dtype.itemsize, _WRITABLE)
    value = wrap(np.ndarray(shape, _NUMPY_DTYPES[dtype], memory))
    value.__class__ = Parameter  # The recorder takes any call on one of these.
    return value


class Lent:
    """Stands as `Storage.is_exposed` once PyTorch has been given memory that treadle made."""

    __slots__ = ("alias", "version")

    def __init__(self, alias: torch.Tensor) -> None:
        self.alias, self.version = alias, alias._version


def read(value: Tensor, cause: str) -> torch.Tensor:
    """The values, for a call that neither changes nor keeps them."""
    array = context.executor.read(value, cause)
    return torch.from_numpy(array if _suits_pytorch(array) else array.copy())


def lend(value: Tensor, cause: str) -> torch.Tensor:
    """A PyTorch tensor on the same memory. It requires no gradient."""
    finish_uses(value, cause)
    storage, array = value._storage, context.executor.read(value, cause)
    if type(storage.is_exposed) is Lent:
        whole = storage.is_exposed.alias
    elif type(storage) is Storage and type(storage.root) is np.ndarray:
        if not _suits_pytorch(storage.root):
            return torch.from_numpy(array.copy())
        if torch.is_inference_mode_enabled():
            with torch._C._InferenceMode(False):
                whole = torch.from_numpy(storage.root)
        else:
            whole = torch.from_numpy(storage.root)
        storage.is_exposed = Lent(whole)
    else:
        return torch.from_numpy(array.copy())
    if has_own_version(value):
        whole = whole.data
    if array is storage.root:
        return whole.detach()
    if not array.size or min(array.strides, default=0) < 0:
        return torch.from_numpy(array.copy())
    size = array.itemsize
    offset = whole.storage_offset() + (array.ctypes.data - whole.data_ptr()) // size
    return whole.as_strided(array.shape, [step // size for step in array.strides], offset).detach()


def blank_like(value: Tensor, shape: tuple[int, ...] | None = None) -> torch.Tensor:
    """PyTorch's `empty_like`. It has the same order in memory, which is that of random draws."""
    dtype = DTYPES[value._data.dtype]
    if shape is not None or value.is_contiguous():
        return torch.empty(shape or value._data.shape, dtype=dtype)
    strides = [abs(stride) for stride in value.stride()]
    return torch.empty_like(torch.empty_strided(value._data.shape, strides, dtype=dtype))


def _suits_pytorch(array: np.ndarray) -> bool:
    return array.flags.writeable and min(array.strides, default=0) >= 0
