"""Gives a result the order in memory that PyTorch's would have.

treadle's results are contiguous, while many of PyTorch's follow an operand that is transposed or
`channels_last`. That decides which `view` is allowed, and the order of dropout's draws. The rules
differ from kernel to kernel, so PyTorch is asked: it makes each such call once, on blank tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from treadle.core.execution import context
from treadle.core.recording import recorded
from treadle.core.state import Storage
from treadle.core.tensor import Tensor
from treadle.pytorch.memory import Declined, is_permuted, unseen
from treadle.pytorch.pending import Pending

MOST_ANSWERS = 4096

Order = tuple[int, ...]  # The axes, from the longest stride to the shortest.

_answers: dict[Hashable, list[Order]] = {}


def any_permuted(values: Any) -> bool:
    """Whether one of these converted arguments is, or stands for, a permuted tensor."""
    for value in values:
        if isinstance(value, Tensor):
            if type(storage := value._storage) is not Storage:
                if storage.is_permuted:  # type: ignore[attr-defined]
                    return True
            elif value._path and is_permuted(value._data.shape, _layout(value).strides):
                return True
        elif (type(value) is list or type(value) is tuple) and any_permuted(value):
            return True
    return False


def _layout(value: Tensor) -> Any:
    """Unlike `stride`, it keeps the strides of axes of length one, which PyTorch looks at."""
    return context.numpy.layout(value)


def in_pytorchs_order(result: Any, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """treadle's `result` for this call of PyTorch's function, stored as that function's is."""
    results = [result] if type(result) is Tensor else result
    if all(each.ndim < 2 for each in results):
        return result
    with unseen():
        backends = torch._C._get_flash_sdp_enabled(), torch._C._get_mkldnn_enabled()
        key = func, torch.is_grad_enabled(), backends, _key(args), _key(list(kwargs.items()))
        if (orders := _answers.get(key)) is None:
            if len(_answers) >= MOST_ANSWERS:
                _answers.clear()
            args, kwargs = tree_map_only(torch.Tensor, _blank, (args, kwargs))
            orders = _answers[key] = list(map(_order, tree_leaves(func(*args, **kwargs)), results))
    results = list(map(_in_order, results, orders))
    return results[0] if type(result) is Tensor else results


def _key(argument: Any) -> Any:
    """All of an argument that may decide the order of a result."""
    if isinstance(argument, torch.Tensor):
        return argument.shape, *_strides_and_grad(argument), argument.dtype
    if isinstance(argument, list | tuple):
        return tuple(map(_key, argument))
    if type(argument) is slice:
        return slice, _key((argument.start, argument.stop, argument.step))
    return type(argument), bool(argument) if isinstance(argument, float) else argument


def _strides_and_grad(tensor: Any) -> tuple[Sequence[int], bool]:
    if type(tensor) is Pending:
        if (value := tensor._value) is not None:
            layout = _layout(value)
            return tuple([abs(x) // layout.itemsize for x in layout.strides]), value.requires_grad
        tensor = tensor._real
    return tensor.stride(), tensor.requires_grad


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    """Zero is a valid index, and a mask must select something."""
    strides, requires_grad = _strides_and_grad(tensor)
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, strides))
    memory = torch.full((span,), tensor.dtype is torch.bool, dtype=tensor.dtype, device="cpu")
    return memory.as_strided(tensor.shape, strides).detach().requires_grad_(requires_grad)


def _order(theirs: torch.Tensor, ours: Tensor) -> Order:
    shape, strides = theirs.shape, theirs.stride()
    if not is_permuted(shape, strides):
        return tuple(range(len(shape)))
    if (
        tuple(shape) != ours._data.shape or theirs.is_contiguous()
    ):  # Only axes of length one are out of order.
        raise Declined("the order of its result in memory")
    return tuple(sorted(range(len(shape)), key=lambda x: (-strides[x], shape[x] == 1)))


def _in_order(result: Tensor, order: Order) -> Tensor:
    shape, strides = result._data.shape, result.stride()
    steps = [strides[axis] for axis in order if shape[axis] > 1]
    return result if steps == sorted(steps, reverse=True) else _stored_as(result, *order)


@recorded()
def _stored_as(input: Tensor, *order: int) -> Tensor:
    return input.permute(order).contiguous().permute([*map(order.index, range(len(order)))])
