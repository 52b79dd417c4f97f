"""Whole derivatives of a function, one backward pass per element of its result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import treadle
from treadle.autograd.gradients import as_tuple, grad
from treadle.core.grad_mode import enable_grad
from treadle.core.tensor import Tensor

__all__ = ["hessian", "jacobian", "vjp"]

Tensors = Tensor | tuple[Tensor, ...]


def jacobian(
    func: Callable[..., Tensors],
    inputs: Tensors,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """The derivative of each output by each input, of shape `output.shape + input.shape`.

    Tuples of outputs and of inputs give tuples, nested in that order. `strict` refuses an output
    that does not depend on an input. `vectorize` and `strategy` do not change the result.

    Examples:
        >>> treadle.autograd.functional.jacobian(treadle.square, treadle.tensor([1.0, 2.0]))
        tensor([[2., 0.],
                [0., 4.]])
    """
    with enable_grad():
        variables = _variables(inputs, create_graph)
        outputs = func(*variables)
        blocks = [
            _shaped_like(inputs, jacobian_blocks(output, variables, create_graph, strict))
            for output in as_tuple(outputs)
        ]
    return _shaped_like(outputs, blocks)


def hessian(
    func: Callable[..., Tensor],
    inputs: Tensors,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """The second derivatives of a function whose result has one element."""

    def gradient(*variables: Tensor) -> Any:
        output = func(*variables)
        if not isinstance(output, Tensor) or output.numel() != 1:
            raise RuntimeError("hessian: the function must return a tensor with a single element")
        return _shaped_like(inputs, _pull([output], variables, [None], True, strict))

    return jacobian(gradient, inputs, create_graph, strict)


def vjp(
    func: Callable[..., Tensors],
    inputs: Tensors,
    v: Tensors | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """The function's result, and the product of `v` with its Jacobian."""
    with enable_grad():
        variables = _variables(inputs, create_graph)
        outputs = func(*variables)
        results = as_tuple(outputs)
        seeds = [None] * len(results) if v is None else as_tuple(v)
        if len(seeds) != len(results):
            raise RuntimeError(f"vjp: got {len(seeds)} vectors for {len(results)} outputs")
        products = _pull(results, variables, seeds, create_graph, strict)
    kept = [result if create_graph else result.detach() for result in results]
    return _shaped_like(outputs, kept), _shaped_like(inputs, products)


def jacobian_blocks(
    output: Tensor, variables: Sequence[Tensor], create_graph: bool = False, strict: bool = False
) -> list[Tensor]:
    """The derivative of an `output` that is already computed, by each of `variables`."""
    if output.numel() == 0:
        return [x.new_zeros((*output.shape, *x.shape)) for x in variables]
    rows = [_pull([y], variables, [None], create_graph, strict) for y in output.flatten().unbind()]
    return [
        treadle.stack(column).reshape((*output.shape, *x.shape))
        for column, x in zip(zip(*rows), variables)
    ]


def _pull(
    outputs: Sequence[Tensor],
    variables: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
    create_graph: bool,
    strict: bool,
) -> list[Tensor]:
    """`grad`, with zeros where the outputs do not depend on a variable."""
    live = [i for i, output in enumerate(outputs) if output.requires_grad]
    grads = grad(
        [outputs[i] for i in live],
        variables,
        [seeds[i] for i in live],
        retain_graph=True,
        create_graph=create_graph,
        allow_unused=True,
    )
    for position, found in enumerate(grads):
        if strict and found is None:
            raise RuntimeError(f"an output is independent of input {position}, and strict=True")
    return [x.new_zeros(x.shape) if found is None else found for x, found in zip(variables, grads)]


def _variables(inputs: Tensors, create_graph: bool) -> list[Tensor]:
    """A distinct tensor per input, even if one is passed twice."""
    return [
        x.clone() if create_graph and x.requires_grad else x.detach().requires_grad_()
        for x in as_tuple(inputs)
    ]


def _shaped_like(given: Tensors, items: Sequence[Any]) -> Any:
    return items[0] if isinstance(given, Tensor) else tuple(items)
