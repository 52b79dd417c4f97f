"""Whole Jacobians: a function runs once, and its linear map is mapped over a basis."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from treadle.core.functions.creation import eye
from treadle.core.tensor import Tensor
from treadle.core.trees import leaves_of, map_leaves, with_leaves
from treadle.func.batched import Level
from treadle.func.derivatives import Argnums, by_arguments, differentiable, forward, reverse
from treadle.func.interception import Interceptor
from treadle.func.mapping import vmap


def jacrev(
    func: Callable[..., Any],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """A function that gives the Jacobian of `func` row by row, which suits few outputs.

    Each result of `func` is replaced by its derivatives by the arguments `argnums`, whose axes
    come after the result's own. `chunk_size` finds that many rows at a time, to save memory.

    Examples:
        >>> treadle.func.jacrev(treadle.square)(treadle.tensor([1.0, 2.0]))
        tensor([[2., 0.],
                [0., 4.]])
    """
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"jacrev: chunk_size must be None or at least 1, got {chunk_size}")

    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        function, primals = by_arguments("jacrev", func, argnums, args, kwargs)
        output, aux, pull = reverse("jacrev", function, primals, has_aux)
        results = leaves_of(output)
        for x in results:
            if not x.is_floating_point():
                raise RuntimeError(f"jacrev: the results must be floats, got {x.dtype}")
        rows = vmap(pull, chunk_size=chunk_size)(_basis(results))
        blocks = zip(*[_split(each, 0, results) for each in rows])
        found = with_leaves(output, [with_leaves(primals, row) for row in blocks])
        return (found, aux) if has_aux else found

    return jacobian


def jacfwd(
    func: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    randomness: str = "error",
) -> Any:
    """Like `jacrev`, but column by column, which suits few inputs.

    `randomness` is as for `vmap`, with the columns as the examples.
    """

    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        function, primals = by_arguments("jacfwd", func, argnums, args, kwargs)
        inputs = differentiable("jacfwd", primals)

        def run_and_push(tangents: list[Tensor]) -> tuple[Any, Any]:
            output, aux, push = forward("jacfwd", function, primals, has_aux)
            return with_leaves(output, push(tangents)), aux if has_aux else ()

        if randomness == "different":  # Each column needs a run of its own.
            columns, aux = vmap(run_and_push, 0, (-1, 0), randomness)(_basis(inputs))
            aux = map_leaves(lambda x: x[0], aux)
        else:
            with Interceptor(Level(1, randomness, has_examples=False)):
                output, aux, push = forward("jacfwd", function, primals, has_aux)
            columns = with_leaves(output, vmap(push, 0, -1, randomness)(_basis(inputs)))
        blocks = [with_leaves(primals, _split(x, x.ndim - 1, inputs)) for x in leaves_of(columns)]
        found = with_leaves(columns, blocks)
        return (found, aux) if has_aux else found

    return jacobian


def hessian(func: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """A function that gives the second derivatives of `func` by the arguments `argnums`."""
    return jacfwd(jacrev(func, argnums), argnums)


def _basis(tensors: list[Tensor]) -> list[Tensor]:
    """For each tensor, a batch in which each element of any of them is 1 in turn."""
    identity = eye(sum(x.numel() for x in tensors), device=tensors[0].device)
    return [part.to(x.dtype) for part, x in zip(_split(identity, 1, tensors), tensors)]


def _split(joined: Tensor, axis: int, tensors: list[Tensor]) -> list[Tensor]:
    """Cuts an axis that runs over the elements of all the tensors into the axes of each."""
    before, after = joined.shape[:axis], joined.shape[axis + 1 :]
    parts = joined.split([x.numel() for x in tensors], axis)
    return [part.reshape((*before, *x.shape, *after)) for part, x in zip(parts, tensors)]
