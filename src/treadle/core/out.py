"""The `out=` argument, for every recorded function: the result is computed, and then copied."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.core.state import is_tensor


def call_with_out(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """An empty `out` takes the result's shape, as in PyTorch. If one is unfit, none is written."""
    name, out = function.__name__, kwargs.pop("out")
    result = function(*args, **kwargs)
    if out is None:
        return result
    values = result if isinstance(result, tuple) else (result,)
    targets = tuple(out) if isinstance(out, tuple | list) else (out,)
    if len(targets) != len(values) or not all(map(is_tensor, (*targets, *values))):
        wanted = "a tensor" if len(values) == 1 else f"a tuple of {len(values)} tensors"
        raise TypeError(f"{name}: out must be {wanted}")
    for target, value in zip(targets, values):
        if value.requires_grad:
            raise RuntimeError(f"{name}: out= has no gradient, but an argument requires grad")
        if value.dtype.category > target.dtype.category:
            raise RuntimeError(f"{name}: cannot store a {value.dtype} result in {target.dtype}")
        if target.shape != value.shape and target.numel():
            raise RuntimeError(
                f"{name}: out has the shape {list(target.shape)}, and the result "
                f"{list(value.shape)}; pass one of that shape, or an empty one"
            )
    for target, value in zip(targets, values):
        if target.shape != value.shape:
            target.data = target.new_empty(value.shape)
        target.copy_(value)
    return tuple.__new__(type(result), targets) if isinstance(result, tuple) else out
