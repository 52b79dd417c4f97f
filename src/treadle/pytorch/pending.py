"""What a PyTorch program holds in place of a result that treadle computes."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from treadle.core.dispatch import needs_grad
from treadle.core.state import Storage
from treadle.core.tensor import Tensor
from treadle.pytorch import memory
from treadle.pytorch.handover import hand_over

PRUNED_FROM = 4096

_make, _DTYPES, _reference = torch.Tensor._make_wrapper_subclass, memory.DTYPES, weakref.ref
# C++ that asks for its address, which is null, then gets an error.
_forbid_address = torch._C._set_throw_on_mutable_data_ptr
_held: list[weakref.ref[Pending]] = []  # All that have no real tensor yet, and some dead ones.
_prune_at = PRUNED_FROM


class Pending(torch.Tensor):
    """It stands for treadle's `_value` until PyTorch needs it, and for `_real` from then on.

    `dispatch` adds the methods that make calls on it.
    """

    __slots__ = ("_real", "_value")
    __setattr__ = object.__setattr__

    _value: Tensor | None
    _real: torch.Tensor | None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For calls from C++, where autograd has already taken this tensor for a leaf."""
        with memory.unseen():
            args, kwargs = tree_map_only(Pending, _beneath_autograd, (args, kwargs or {}))
        return func(*args, **kwargs)

    def as_subclass(self, cls: Any) -> Any:
        return real_of(self, "as_subclass()").as_subclass(cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        real = real_of(self, "pickling")
        vars(real).update({k: v for k, v in vars(self).items() if k != _FORWARDS_GRADIENT})
        return real.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


_FORWARDS_GRADIENT = "_forwards_gradient"


def pending(value: Tensor) -> Pending:
    global _prune_at
    if type(value._storage) is not Storage:
        raise memory.Declined("a view of a tensor that PyTorch holds")
    data = value._data
    result = _make(
        Pending, data.shape, dtype=_DTYPES[data.dtype], requires_grad=value._requires_grad
    )
    _forbid_address(result)
    result._value, result._real = value, None
    _held.append(_reference(result))
    if len(_held) > _prune_at:
        _prune_at = PRUNED_FROM + 2 * len(_still_held())
    return result


def _still_held() -> list[Pending]:
    held = [x for reference in _held if (x := reference()) is not None and x._real is None]
    _held[:] = map(weakref.ref, held)
    return held


def own_value(tensor: Any) -> Tensor | None:
    """treadle's tensor behind a pending one, if PyTorch has no way to its memory."""
    if type(tensor) is not Pending or (value := tensor._value) is None:
        return None
    return None if value._storage.is_exposed else value


def real_of(tensor: Pending, cause: str | None) -> torch.Tensor:
    """The ordinary tensor that it stands for from now on."""
    if (value := tensor._value) is not None:
        with memory.unseen():
            if needs_grad(value):
                held = [(x, x._value) for x in _still_held() if x._value is not None]
                tracked = [pair for pair in held if needs_grad(pair[1])]
                for (each, _), real in zip(tracked, hand_over([x for _, x in tracked], cause)):
                    each._real, each._value = real, None
            else:
                tensor._real, tensor._value = memory.lend(value, cause or "a call to PyTorch"), None
    assert tensor._real is not None
    return tensor._real


def with_real(value: Any, cause: str | None) -> Any:
    """`value`, with an ordinary tensor for each pending one in it."""
    kind = type(value)
    if kind is Pending:
        return real_of(value, cause)
    if kind is tuple or kind is list:
        items = [with_real(item, cause) for item in value]
        return value if all(new is old for new, old in zip(items, value)) else kind(items)
    if kind is dict:
        items = with_real(list(value.values()), cause)
        is_same = all(new is old for new, old in zip(items, value.values()))
        return value if is_same else dict(zip(value, items))
    if kind is slice:
        return slice(*with_real((value.start, value.stop, value.step), cause))
    if isinstance(value, tuple | list | dict) and any(
        type(leaf) is Pending for leaf in tree_leaves(value)
    ):
        return tree_map_only(Pending, lambda x: real_of(x, cause), value)
    return value


def call_on_real(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], cause: str | None
) -> Any:
    """Makes a call in PyTorch. One that returns its operand returns the pending tensor."""
    real_args = with_real(args, cause)
    real_kwargs = kwargs and with_real(kwargs, cause)
    if real_args is args and real_kwargs is kwargs:
        with torch._C.DisableTorchFunctionSubclass():  # It is in a container of another kind.
            return func(*args, **kwargs)
    result = func(*real_args, **real_kwargs)
    if args and result is real_args[0]:
        return args[0]
    return kwargs["out"] if "out" in kwargs and result is real_kwargs["out"] is not None else result


def _beneath_autograd(tensor: Pending) -> torch.Tensor:
    if tensor.requires_grad and _FORWARDS_GRADIENT not in vars(tensor):
        vars(tensor)[_FORWARDS_GRADIENT] = True
        reference = weakref.ref(tensor)

        def forward(grad: torch.Tensor) -> None:
            if (alive := reference()) is not None and grad is not None:
                real_of(alive, "a C++ extension").backward(grad, retain_graph=True)  # type: ignore[no-untyped-call]

        tensor.register_hook(forward)  # type: ignore[no-untyped-call]
    if tensor._value is None:
        return real_of(tensor, None)
    return memory.lend(tensor._value, "a call from C++")
