"""What a tensor holds. `Tensor` adds the methods, which are defined in terms of this."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeGuard

import numpy as np

from treadle.core.primitives.saving import Saving
from treadle.core.stretch import NO_STRETCH, StretchState
from treadle.core.versions import VersionCounter, version_of

if TYPE_CHECKING:
    from treadle.core.anomaly import Origin
    from treadle.core.primitives import Pullback, Pullbacks, Shape, View
    from treadle.core.tensor import Tensor

    # An integer picks that row: `x[i]` has no time for more.
    Path = tuple[View | int | VersionCounter, ...]
    Hooks = dict[int, Callable[[Tensor], Tensor | None]]

# One clock orders recorded operations and in-place writes. It gives the backward loop its order,
# and shows whether a saved tensor was edited after it was saved.
tick = itertools.count(1).__next__

# Hooks run in the order of their keys, and `retain_grad` must see what the others leave.
RETAINING_HOOK = sys.maxsize


class Data(Protocol):
    """A tensor's values: an array, or what stands for one until it is computed."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...


class Storage:
    """The memory that a tensor shares with its views and detached aliases."""

    __slots__ = (
        "edited_at",
        "first_array",
        "first_slot",
        "is_exposed",
        "root",
        "stretch",
        "written_at",
    )

    root: Any  # A `Data`.
    written_at: int  # When any tensor last wrote to it,
    edited_at: int  # and when one without a `VersionCounter` did.
    is_exposed: Any  # Whether NumPy or DLPack may reach it; see `exposure`.
    stretch: StretchState  # The last one that used it,
    first_slot: int  # and by which of its operands,
    first_array: Any  # which held this part of it.

    is_partial = False  # In a trace: whether the tensor that it stands for is a view of another.


class Backward:
    """A tensor's `grad_fn`: the operation that made it, and where its gradient goes next."""

    __slots__ = (
        "__weakref__",
        "dtype",
        "edges",
        "hooks",
        "operation",
        "origin",
        "pullbacks",
        "recorded_at",
        "shape",
    )

    def __init__(
        self,
        operation: object,
        result: Data,
        edges: list[Backward | Tensor],
        pullbacks: Pullbacks,
    ) -> None:
        self.operation = operation
        self.shape = result.shape
        self.dtype = result.dtype
        self.edges = edges
        self.pullbacks: Pullbacks | None = pullbacks  # None once released
        self.hooks: Hooks | None = None
        self.origin: Origin | None = None  # Kept only while anomalies are being detected.
        self.recorded_at: float = tick()

    def release(self) -> None:
        """Frees the tensors that were saved for the backward pass.

        An operation that saved only constants stays usable, as in PyTorch: scripts cast or slice
        an input once, and go back through that on every step.
        """
        for pullback in self.pullbacks or ():
            for saved in saved_by(pullback):
                if saved._data.shape or saved._requires_grad or saved._is_saved_result:
                    self.pullbacks = None
                    return

    def check_unchanged(self, saved: Tensor) -> None:
        if version_of(saved).edited_at > self.recorded_at:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: the {saved.dtype}{list(saved.shape)} saved by {self.name()}"
            )

    def name(self) -> str:
        name = getattr(self.operation, "__name__", type(self.operation).__name__)
        return f"{name}Backward"

    def __repr__(self) -> str:
        return f"<{self.name()}>"


# The `_grad_fn` of a deferred result. Its real autograd graph is built only if someone needs it.
UNSEALED: Backward = object.__new__(Backward)


class TensorState:
    __slots__ = (
        "__dict__",
        "__weakref__",
        "_base",
        "_data",
        "_grad",
        "_grad_fn",
        "_path",
        "_requires_grad",
        "_signature",
        "_slot",
        "_storage",
        "_stretch",
        "_viewed_at",
    )

    _data: Any  # A `Data`; which kind is the executor's business.
    _storage: Storage
    _path: Path  # The views that lead from the storage's root to this tensor.
    _requires_grad: bool
    _grad: Tensor | None
    _grad_fn: Backward | None
    _base: Tensor | None  # The tensor whose autograd graph a write through this view changes.
    _viewed_at: int  # With a base: when this view's `_grad_fn` was last derived from the base's.
    _stretch: StretchState  # The last one that used it,
    _slot: int  # and its number there.
    _signature: Any  # All that a recorded call depends on but values; None until that is needed.

    # Few tensors set these, so they cost nothing until then.
    _hooks: Hooks | None = None  # A leaf's; those of other tensors are on their `grad_fn`.
    _is_saved_result = False
    _is_batched = False  # Whether it stands for one example of a batch, under `vmap`.

    _concrete: ClassVar[type[Tensor]]


def wrap(data: Data, storage: Storage | None = None, path: Path = ()) -> Tensor:
    """A tensor that needs no gradient, on `storage` or on storage of its own."""
    if storage is None:
        storage = Storage()  # An `__init__` would add a fifth to the time of making a tensor.
        storage.root = data
        storage.written_at = storage.edited_at = 0
        storage.is_exposed = False
        storage.stretch = NO_STRETCH
    tensor = _allocate(TensorState._concrete)
    tensor._data = data
    tensor._storage = storage
    tensor._path = path
    tensor._requires_grad = False
    tensor._grad = tensor._grad_fn = tensor._base = tensor._signature = None
    tensor._stretch = NO_STRETCH
    return tensor


_allocate = object.__new__


def note_edit(tensor: Tensor) -> None:
    """Call this after writing to a tensor."""
    tensor._storage.written_at = version_of(tensor).edited_at = tick()


def saved_by(pullback: Pullback | None) -> Sequence[Tensor]:
    """The tensors that a pullback has declared."""
    return pullback.saved if type(pullback) is Saving else ()


def is_tensor(obj: object) -> TypeGuard[Tensor]:
    """Whether a value is a `Tensor`."""
    return isinstance(obj, TensorState)
