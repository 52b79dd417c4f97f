"""`vmap`: a function of one example becomes a function of a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from treadle.core import random
from treadle.core.functions.joining import cat
from treadle.core.state import is_tensor
from treadle.core.tensor import Tensor
from treadle.core.trees import broadcast_prefix, leaves_of, map_leaves, with_leaves
from treadle.func.batched import Level, hide_axis, is_batched, show_axis
from treadle.func.interception import Interceptor

RANDOMNESS = ("error", "different", "same")


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """A function that maps `func` over an axis of its arguments, and stacks the results.

    `func` runs once, and each of its operations handles the whole batch. `in_dims` and `out_dims`
    give the axis, or None for a value that all examples share: one for everything, or nested as
    the arguments and results are. Keyword arguments are not mapped. `randomness` says whether the
    examples get "different" random numbers or the "same", or whether a draw is an "error".
    `chunk_size` maps that many examples at a time, to save memory.

    Examples:
        >>> rows = treadle.tensor([[1.0, 2.0], [3.0, 4.0]])
        >>> treadle.vmap(treadle.dot)(rows, rows)
        tensor([ 5., 25.])
    """
    if randomness not in RANDOMNESS:
        raise RuntimeError(f"vmap: randomness must be one of {RANDOMNESS}, got {randomness!r}")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"vmap: chunk_size must be None or at least 1, got {chunk_size}")
    in_dims, out_dims = map_leaves(_checked_dim, (in_dims, out_dims))

    @functools.wraps(func, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        size, batches = _batches(args, in_dims)

        def run(start: int, count: int) -> tuple[Any, list[Any]]:
            level = Level(count, randomness)
            with Interceptor(level):
                examples = [
                    x if batch is None else hide_axis(_part(batch, start, count), level)
                    for x, batch in zip(leaves_of(args), batches)
                ]
                result = func(*with_leaves(args, examples), **kwargs)
                dims = _output_dims(out_dims, result)
                pairs = zip(leaves_of(result), dims)
                return with_leaves(result, [_stacked(x, dim, level) for x, dim in pairs]), dims

        if chunk_size is None or size <= chunk_size:
            return run(0, size)[0]
        state, chunks = random.get_rng_state() if randomness == "same" else None, []
        for start in range(0, size, chunk_size):
            if state is not None:
                random.set_rng_state(state)
            result, dims = run(start, min(chunk_size, size - start))
            chunks.append(leaves_of(result))
        joined = [x[0] if dim is None else cat(x, dim) for x, dim in zip(zip(*chunks), dims)]
        return with_leaves(result, joined)

    return mapped


def _checked_dim(dim: object) -> object:
    if dim is not None and type(dim) is not int:
        raise ValueError(f"vmap: in_dims and out_dims must hold integers or None, got {dim!r}")
    return dim


def _batches(args: tuple[Any, ...], in_dims: Any) -> tuple[int, list[Tensor | None]]:
    """The number of examples, and each leaf with its mapped axis first, or None if it has none."""
    if (dims := broadcast_prefix(in_dims, args)) is None:
        raise ValueError(f"vmap: in_dims={in_dims} does not match the structure of the arguments")
    batches: list[Tensor | None] = []
    for x, dim in zip(leaves_of(args), dims):
        if dim is not None and not is_tensor(x):
            raise ValueError(f"vmap: cannot map over a {type(x).__name__}; give it in_dims=None")
        if dim is not None and not -x.ndim <= dim < x.ndim:
            raise ValueError(f"vmap: in_dims has {dim} for a tensor of shape {list(x.shape)}")
        batches.append(None if dim is None else x.movedim(dim, 0) if dim else x)
    sizes = [len(batch) for batch in batches if batch is not None]
    if not sizes:
        raise ValueError("vmap: expected at least one tensor to map over")
    if len(set(sizes)) > 1:
        raise ValueError(f"vmap: the mapped axes must have one size, got {sizes}")
    return sizes[0], batches


def _part(batch: Tensor, start: int, count: int) -> Tensor:
    return batch if count == len(batch) else batch.narrow(0, start, count)


def _output_dims(out_dims: Any, result: Any) -> list[Any]:
    if (
        dims := broadcast_prefix(out_dims, (result,) if _is_alone(out_dims, result) else result)
    ) is None:
        raise ValueError(f"vmap: out_dims={out_dims} does not match the structure of the result")
    return dims


def _is_alone(out_dims: Any, result: Any) -> bool:
    return is_tensor(result) and isinstance(out_dims, tuple)


def _stacked(x: Any, dim: int | None, level: Level) -> Any:
    if dim is None:
        if is_batched(x, level):
            raise ValueError("vmap: out_dims is None for a result that depends on the example")
        return x
    if not is_tensor(x):
        raise ValueError(f"vmap: the function must return tensors, got a {type(x).__name__}")
    physical = show_axis(x, level)
    return physical.movedim(0, dim) if dim else physical
