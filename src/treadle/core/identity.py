"""Changes to what a tensor is, and not to its values: its `grad_fn`, its gradient, its memory."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from treadle.core.dispatch import needs_grad
from treadle.core.execution import at_once, context
from treadle.core.functions.arguments import check_tensors, describe
from treadle.core.grad_mode import recording
from treadle.core.kinds import is_float
from treadle.core.mutation import in_place_docstring
from treadle.core.recording import Entry, note_effect, recorded
from treadle.core.sparse import SparseRows
from treadle.core.state import note_edit, tick, wrap
from treadle.core.stretch import finish_changes, finish_uses
from treadle.core.versions import version_of, views_in, with_new_version

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


def detach(input: Tensor) -> Tensor:
    """A tensor that shares this one's memory, but is outside the autograd graph."""
    recorder = context.recorder
    if input._stretch.is_open or (recorder is not None and recorder.records_all):
        return _detach_in_stretch(input)
    return wrap(input._data, input._storage, input._path)


@recorded(only_moves=True)
def _detach_in_stretch(input: Tensor) -> Tensor:
    if input._stretch.is_deferred:  # It is another thread's, or this call is not being recorded.
        finish_changes(input, "detach()")
    return wrap(input._data, input._storage, input._path)


def detach_(input: Tensor) -> Tensor:
    """Takes the tensor out of the autograd graph in place, which makes it a leaf."""
    before_altering(input, "detach_()")
    input._grad_fn, input._requires_grad, input._base = None, False, None
    return input


def requires_grad_(input: Tensor, requires_grad: bool = True) -> Tensor:
    """Sets whether gradients flow to a leaf, and returns it."""
    recorder = context.recorder
    if recorder is not None and (input._stretch is recorder.stretch or recorder.records_all):
        return recorder.call(_SET_REQUIRES_GRAD, (input, bool(requires_grad)), None)
    return _set_requires_grad(input, requires_grad)


def _set_requires_grad(input: Tensor, requires_grad: bool) -> Tensor:
    if input._stretch.is_deferred:
        input._stretch.end("requires_grad_()")
    if needs_grad(input) and input._grad_fn is not None:
        if not requires_grad:
            raise RuntimeError("requires_grad can only be switched off on a leaf; use detach()")
        return input
    if requires_grad and not is_float(input._data.dtype):
        raise RuntimeError(f"only floating-point tensors can require grad, not {describe(input)}")
    if requires_grad and input._base is not None:
        input._base = None  # A leaf's `grad_fn` no longer follows from its base's.
    if input._requires_grad != bool(requires_grad):
        input._requires_grad, input._signature = bool(requires_grad), None
    return input


_SET_REQUIRES_GRAD = Entry(_set_requires_grad, makes_leaf=True, writes=True)


def get_grad(tensor: Tensor) -> Tensor | None:
    recorder = context.recorder
    if recorder is not None and recorder.journal is not None:
        recorder.journal.note_read(tensor)
    return tensor._grad


def set_grad(tensor: Tensor, grad: Tensor | None) -> None:
    if grad is not None and not isinstance(grad, SparseRows):
        check_tensors("grad", grad)
        if (grad._data.shape, grad._data.dtype) != (tensor._data.shape, tensor._data.dtype):
            raise RuntimeError(f"grad: {describe(grad)} does not match {describe(tensor)}")
        if grad.device is not tensor.device:
            raise RuntimeError(f"grad: it is on {grad.device}, and its tensor on {tensor.device}")
    assign_grad(tensor, grad)


def assign_grad(tensor: Tensor, grad: Any) -> None:
    """Sets `.grad` to a gradient that is known to fit."""
    recorder = context.recorder
    if recorder is not None and recorder.journal is not None:
        recorder.journal.note_assignments((tensor,))
    tensor._grad = grad


def get_data(tensor: Tensor) -> Tensor:
    """Like `detach`, but a backward pass does not mind edits through it, and sees their values."""
    recorder = context.recorder
    if not (tensor._stretch.is_open or (recorder is not None and recorder.records_all)):
        return wrap(tensor._data, tensor._storage, with_new_version(tensor._path))
    data = _data_in_stretch(tensor)
    data._path = with_new_version(tensor._path)  # A deferred call gives the counter of its trace.
    return data


@recorded(only_moves=True)
def _data_in_stretch(tensor: Tensor) -> Tensor:
    data = _detach_in_stretch(tensor)
    data._path = with_new_version(data._path)
    return data


class Follower(weakref.ref["Tensor"]):
    """While it lives, `alias` stands for `tensor`, even if that is given other `.data`.

    An autograd node can so save one of its own results without closing a reference cycle.
    """

    __slots__ = ("alias",)

    alias: Callable[[], Tensor | None]

    @classmethod
    def of(cls, tensor: Tensor, alias: Tensor) -> Follower:
        follower = cls(tensor)
        follower.alias = weakref.ref(alias)
        return follower


def set_data(tensor: Tensor, data: Tensor) -> None:
    """Moves `tensor` to the memory of `data`, and keeps its `grad_fn` and its count of edits."""
    check_tensors("data", data)
    if is_same_view(data, tensor):
        return  # `x.data += y` ends by assigning `x.data` to itself.
    if needs_grad(tensor) and not is_float(data._data.dtype):
        raise RuntimeError(f"data: a tensor that requires grad cannot hold {describe(data)}")
    cause = "assigning to .data"
    finish_changes(data, cause)
    before_altering(tensor, cause)
    path = with_new_version(data._path, version_of(tensor).edited_at)
    followers = [x.alias() for x in weakref.getweakrefs(tensor) if type(x) is Follower]
    for each in tensor, *followers:
        if each is not None:
            _move(each, data)
            each._path, each._base, each._signature = path, None, None


def is_same_view(first: Tensor, second: Tensor) -> bool:
    return first._storage is second._storage and views_in(first._path) == views_in(second._path)


def in_place_view(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`unsqueeze_` from `unsqueeze`: the tensor becomes a view of its old self."""

    @functools.wraps(view, updated=())
    def become(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        before_altering(input, f"{view.__name__}_()")
        return at_once(turn_into_view, input, *args, **kwargs)

    def turn_into_view(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_in_graph = needs_grad(input)
        if is_in_graph and input._grad_fn is None and context.grad_enabled:
            raise RuntimeError(f"{view.__name__}_: cannot change a leaf that requires grad")
        note_edit(input)  # A gradient rule that saved it must not go on.
        old = detach(input)
        old._grad_fn, old._requires_grad, old._base = input._grad_fn, is_in_graph, input._base
        old._viewed_at = tick()
        with recording(context.grad_enabled or input._grad_fn is not None):
            new = view(old, *args, **kwargs)
        _move(input, new)
        if new._base is not None:
            input._grad_fn, input._base, input._viewed_at = new._grad_fn, new._base, new._viewed_at
        return input

    become.__name__, become.__doc__ = f"{view.__name__}_", in_place_docstring(view)
    return become


def _move(tensor: Tensor, source: Tensor) -> None:
    tensor._data, tensor._storage, tensor._path = source._data, source._storage, source._path


def before_altering(tensor: Tensor, cause: str) -> None:
    """Call this before changing what a tensor is, in a way that is not recorded."""
    note_effect(cause)
    finish_uses(tensor, cause)
    tensor._signature = None
