"""The backward pass from several outputs, or to chosen inputs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from treadle.core.backward import backward_from, gradients_by
from treadle.core.grad_mode import recording
from treadle.core.tensor import Tensor

Item = TypeVar("Item")


def backward(
    tensors: Tensor | Iterable[Tensor],
    grad_tensors: Tensor | Iterable[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensor | Iterable[Tensor] | None = None,
) -> None:
    """Runs the backward pass from several tensors at once; see `Tensor.backward`.

    Their gradients are added to the `.grad` of each of `inputs`, or of every leaf.
    """
    outputs = as_tuple(tensors)
    seeds = _one_each("backward", outputs, grad_tensors)
    backward_from(outputs, seeds, retain_graph, create_graph, inputs)


def grad(
    outputs: Tensor | Iterable[Tensor],
    inputs: Tensor | Iterable[Tensor],
    grad_outputs: Tensor | Iterable[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of `outputs` with respect to each of `inputs`. It leaves `.grad` alone.

    `grad_outputs` weighs the outputs' elements, and is needed unless each output has just one. With
    `create_graph` the results can be differentiated in turn. An input that the outputs do not
    depend on is an error, or gives None with `allow_unused`, or zeros with `materialize_grads`.

    Examples:
        >>> x = treadle.tensor(3.0, requires_grad=True)
        >>> (slope,) = treadle.autograd.grad(x**3, x, create_graph=True)
        >>> (curvature,) = treadle.autograd.grad(slope, x)
        >>> slope.item(), curvature.item()
        (27.0, 18.0)
    """
    if is_grads_batched or not only_inputs:
        raise NotImplementedError("grad: is_grads_batched and only_inputs=False are not supported")
    if materialize_grads and allow_unused is False:
        raise ValueError("grad: materialize_grads=True needs allow_unused to be True or None")
    outputs, inputs = as_tuple(outputs), as_tuple(inputs)
    if not inputs:
        raise RuntimeError("grad: `inputs` cannot be empty")
    seeds = _one_each("grad", outputs, grad_outputs)
    keep = bool(create_graph if retain_graph is None else retain_graph)

    def unused(position: int) -> Tensor | None:
        if materialize_grads:
            return inputs[position].new_zeros(inputs[position].shape).requires_grad_(create_graph)
        if not allow_unused:
            raise RuntimeError(
                f"grad: input {position} appears to not have been used in the graph; "
                "set allow_unused=True if this is the desired behavior"
            )
        return None

    with recording(create_graph):
        found = gradients_by(inputs, outputs, seeds, keep)
        return tuple(unused(i) if grad is None else grad for i, grad in enumerate(found))


def Variable(data: Tensor, requires_grad: bool = False) -> Tensor:
    """An old spelling that scripts still use: a leaf that shares the memory of `data`."""
    if not isinstance(data, Tensor):
        raise TypeError(f"Variable: expected a tensor, got {type(data).__name__}")
    return data.detach().requires_grad_(requires_grad)


def as_tuple(tensors: Tensor | Iterable[Item]) -> tuple[Tensor | Item, ...]:
    return (tensors,) if isinstance(tensors, Tensor) else tuple(tensors)


def _one_each(
    call: str, outputs: tuple[Tensor, ...], gradients: Tensor | Iterable[Tensor | None] | None
) -> tuple[Tensor | None, ...]:
    seeds = (None,) * len(outputs) if gradients is None else as_tuple(gradients)
    if len(seeds) != len(outputs):
        raise RuntimeError(f"{call}: got {len(outputs)} tensors and {len(seeds)} gradients")
    return seeds
