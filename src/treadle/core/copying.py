"""Copies and pickles of tensors. They keep the class, `requires_grad` and attributes."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.core.devices import Device
from treadle.core.execution import context
from treadle.core.functions.creation import tensor as copy_of
from treadle.core.identity import assign_grad
from treadle.core.recording import note_effect
from treadle.core.state import TensorState

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


def shallow_copy(tensor: Tensor) -> Tensor:
    """A new leaf on the same memory."""
    result = tensor.detach().requires_grad_(tensor.requires_grad)
    set_class(result, type(tensor))
    vars(result).update(_attributes(tensor))
    return result


def deep_copy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    if not tensor.is_leaf:
        raise RuntimeError("only leaf tensors can be deep-copied; detach() this one first")
    memo[id(tensor)] = result = rebuild(type(tensor), tensor, tensor.requires_grad, tensor.device)
    assign_grad(result, copy.deepcopy(tensor.grad, memo))
    vars(result).update(copy.deepcopy(_attributes(tensor), memo))
    return result


def pickled(tensor: Tensor) -> tuple[Any, ...]:
    values = context.executor.read(tensor, "pickling")
    return rebuild, (type(tensor), values, tensor.requires_grad, tensor.device), _attributes(tensor)


def rebuild(
    kind: type[Tensor], values: Tensor | np.ndarray, requires_grad: bool, device: Device
) -> Tensor:
    result = copy_of(values, requires_grad=requires_grad, device=device)
    set_class(result, kind)
    return result


def set_class(tensor: Tensor, kind: type[Tensor]) -> None:
    """Makes a new tensor an instance of a subclass, such as `Parameter`."""
    if type(tensor) is not kind:
        note_effect(f"making a {kind.__name__}")
        tensor.__class__ = kind


def _attributes(tensor: Tensor) -> dict[str, Any]:
    """What users have set on the tensor."""
    return {name: value for name, value in vars(tensor).items() if not hasattr(TensorState, name)}
