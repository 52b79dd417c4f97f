"""`x[key]` and `x[key] = value`.

Integers, slices and None make a view. Tensors, arrays and lists then pick from that view: their
axes move to the front and merge into the rows of one table, for one gather or one scatter.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle.core import dtypes, short
from treadle.core.dispatch import apply, needs_grad
from treadle.core.execution import at_once, context
from treadle.core.functions.arguments import check_same_dtype, describe
from treadle.core.functions.checks import checked_index
from treadle.core.functions.creation import arange, as_tensor
from treadle.core.functions.indexing import on_a_copy, true_positions
from treadle.core.functions.promotion import NUMBER_TYPES, convert, is_literal, moved
from treadle.core.functions.views import can_view, movedim, position_in, select
from treadle.core.mutation import scatter_into, write
from treadle.core.primitives import Combine, Gather, Reshape, Scatter, Shape, Slice
from treadle.core.recording import Entry, note_size, recorded
from treadle.core.routines import by_routine
from treadle.core.sizes import SymbolicInt, broadcast, is_surely, length, sliced, whole
from treadle.core.state import is_tensor, wrap

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


_MASKING = "indexing with a boolean mask"


class Subscript(NamedTuple):
    view: Tensor
    indices: dict[int, Tensor]  # By the first axis of `view` that each applies to.


class Rows(NamedTuple):
    source: Tensor  # The view, with the indexed axes first.
    table_shape: Shape  # Its shape once those are merged.
    positions: Tensor
    picked_axes: tuple[int, ...]  # Where the axes of `positions` stand in the result.
    batch_axes: int  # 1 if each row of `source` picks from a table of its own.


def _is_several(key: Any) -> bool:
    """Whether `key` has a part for each axis. PyTorch takes a short list of non-numbers so too."""
    if isinstance(key, list) and len(key) < 32:
        return not all(isinstance(entry, NUMBER_TYPES) for entry in key)
    return isinstance(key, tuple)


def _entry(entry: Any) -> Any:
    """One part of a key, as None, an ellipsis, a slice, an integer or a tensor."""
    if entry is None or entry is Ellipsis or type(entry) in (int, slice, SymbolicInt):
        return entry
    if isinstance(entry, np.integer):
        return int(entry)
    if isinstance(entry, (str, float)):
        raise IndexError(f"only integers, slices, None, ... and tensors can index, not {entry!r}")
    is_count = type(entry) is range and entry == range(len(entry))
    index = arange(len(entry)) if is_count else as_tensor(entry)
    if not index.numel() and isinstance(entry, Sequence):
        return convert(index, dtypes.int64)
    if index.dtype is dtypes.uint8:
        return convert(index, dtypes.bool_)
    if index.dtype.is_floating_point:
        raise IndexError(f"an index must hold integers or booleans, got {describe(index)}")
    return index if index.ndim or _is_mask(index) or index._is_batched else operator.index(index)


def _is_mask(entry: object) -> bool:
    return is_tensor(entry) and entry.dtype is dtypes.bool_


def _axes_taken(entry: Any) -> int:
    if entry is None or entry is Ellipsis:
        return 0
    return entry.ndim if _is_mask(entry) else 1


def _subscript(x: Tensor, key: Any) -> Subscript:
    entries = [_entry(entry) for entry in (key if _is_several(key) else (key,))]
    sizes = x._data.shape
    spare = len(sizes) - sum(map(_axes_taken, entries))
    if spare < 0:
        raise IndexError(f"index: too many indices for {describe(x)}")
    ranges = whole(sizes)
    shape: list[int] = []
    indices = {}
    axis = 0
    for entry in entries:
        taken = _axes_taken(entry)
        if type(entry) in (int, SymbolicInt):
            ranges[axis] = position_in("index", entry, axis, sizes[axis])
        elif type(entry) is slice:
            ranges[axis] = sliced(sizes[axis], entry)
            if ranges[axis].step < 0:
                raise ValueError("a slice's step must be greater than zero; use flip")
            shape.append(length(ranges[axis]))
        elif entry is Ellipsis:
            taken, spare = spare, 0
            shape += sizes[axis : axis + taken]
        else:
            if entry is not None:
                indices[len(shape)] = entry
                if _is_mask(entry) and entry.shape != sizes[axis : axis + taken]:
                    raise IndexError(
                        f"index: the mask {describe(entry)} does not match {describe(x)}"
                    )
            shape += sizes[axis : axis + taken] or [1]
        axis += taken
    view = x
    if any(kept.step != 1 for kept in ranges) or not all(
        map(is_surely, map(length, ranges), sizes)
    ):
        view = apply(Slice(tuple(ranges)), view)
    if view._data.shape != (*shape, *sizes[axis:]) or (view is x and not indices):
        view = apply(Reshape((*shape, *sizes[axis:])), view)
    if indices:
        indices = {axis: moved(index, x.device) for axis, index in indices.items()}
    return Subscript(view, indices)


def _rows(view: Tensor, indices: dict[int, Tensor]) -> Rows:
    by_axis: dict[int, Tensor] = {}
    for axis, index in indices.items():
        if _is_mask(index):
            found = true_positions(index.reshape(index.shape or 1), _MASKING)
            by_axis.update(enumerate(found.unbind(1), axis))
        elif context.executor.is_iota(index) and index.numel() == view.shape[axis]:
            by_axis[axis] = index
        else:
            by_axis[axis] = checked_index("index", index, view.shape[axis], IndexError, wraps=True)
    axes = list(by_axis)
    shapes = [index.shape for index in by_axis.values()]
    try:
        shape = broadcast(*shapes) if len(axes) > 1 else ()
    except ValueError:
        listed = ", ".join(str(list(each)) for each in shapes)
        raise IndexError(f"index: shapes {listed} do not broadcast") from None
    source = movedim(view, axes, range(len(axes)))
    shared = int(bool(shape) and _counts_rows(indices.get(axes[0]), source.shape[0], shape))
    positions = by_axis[axes[shared]]
    for axis in axes[shared + 1 :]:
        positions = positions * view.shape[axis] + by_axis[axis]
    if shared:
        positions = positions.expand(shape)
    sizes = source.shape
    table_shape = (*sizes[:shared], math.prod(sizes[shared : len(axes)]), *sizes[len(axes) :])
    # As in NumPy, picks replace the indexed axes if those are neighbours, and else come first.
    start = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return Rows(source, table_shape, positions, tuple(range(start, start + positions.ndim)), shared)


def _counts_rows(index: Tensor | None, rows: int, picks: Shape) -> bool:
    """Spots `q[arange(len(q)), actions]`, so that the compiler can keep each row to itself."""
    column = (rows, *[1] * (len(picks) - 1))
    if index is None or index.shape != column or picks[0] != rows:
        return False
    return context.executor.is_iota(index)


def _table(rows: Rows) -> Tensor:
    source = rows.source
    return source if source.shape == rows.table_shape else source.reshape(rows.table_shape)


def getitem(input: Tensor, key: Any) -> Tensor:
    """`input[key]`: a view for integers and slices, and a copy for indices and masks."""
    recorder = context.recorder
    is_recorded = input._requires_grad or input._stretch.is_open
    if not (is_recorded or (recorder is not None and recorder.records_all)):
        found = short.row(input, key) if type(key) is int else short.rows(input, key)
        if found is not None:
            return found
        if recorder and (found := by_routine(_GETITEM, (input, key), None)) is not NotImplemented:
            return found
    if recorder is None:
        return _getitem(input, key)
    return recorder.call(_GETITEM, (input, _recordable(input, key, keeps_mask=False)), None)


def _recordable(x: Tensor, key: Any, keeps_mask: bool) -> Any:
    """The key with a tensor for each list and array, and with positions for each mask.

    Finding those reads the mask, and then the rest of the call can be deferred.
    """
    if type(key) in (int, slice):
        return key
    entries = [_entry(entry) for entry in (key if _is_several(key) else (key,))]
    masks = [entry for entry in entries if _is_mask(entry)]
    if len(masks) == 1 and not keeps_mask and masks[0].ndim and entries[0] is masks[0]:
        (mask,) = masks
        if mask.shape == x.shape[: mask.ndim] and mask.is_cpu:
            entries[:1] = map(wrap, np.nonzero(context.executor.read(mask, _MASKING)))
            note_size(len(entries[0]))
    return tuple(entries)


def _getitem(input: Tensor, key: Any) -> Tensor:
    if type(key) is int and input._data.shape:
        return select(input, 0, key)
    view, indices = _subscript(input, key)
    if not indices:
        return view
    rows = _rows(view, indices)
    picked = apply(Gather(rows.batch_axes), _table(rows), rows.positions)
    return movedim(picked, range(rows.positions.ndim), rows.picked_axes).contiguous()


_GETITEM = Entry(_getitem, only_moves=True, takes_sizes=True)


def setitem(input: Tensor, key: Any, value: Any) -> None:
    """`input[key] = value`."""
    recorder = context.recorder
    is_eager = recorder is None or not recorder.records_all
    if is_eager and short.assign(input, key, value):
        return
    if recorder is None:
        return _assign(input, key, value, Combine.SET)
    arguments = input, key, value, Combine.SET
    if is_eager and by_routine(_ASSIGN, arguments, None) is not NotImplemented:
        return
    if not is_literal(value) and not is_tensor(value):
        value = as_tensor(value, input.dtype, input.device)
    key = _recordable(input, key, keeps_mask=not is_tensor(value) or value.numel() == 1)
    needs_graph = context.grad_enabled and (
        needs_grad(input) or (is_tensor(value) and needs_grad(value))
    )
    is_basic = type(key) is not tuple or not any(map(is_tensor, key))
    if is_eager and is_basic and not needs_graph and not input._stretch.is_open:
        # With the view made at once, the place is an input, and `rows[step] = x` repeats.
        input, key = at_once(getitem, input, key), Ellipsis
    recorder.call(_ASSIGN, (input, key, value, Combine.SET), None)


def _assign(x: Tensor, key: Any, value: Any, combine: Combine) -> None:
    values = convert(value, x.dtype) if is_literal(value) else as_tensor(value, x.dtype, x.device)
    view, indices = _subscript(x, key)
    if not indices:
        values = _spread(values, view.shape)
        write(view, values if combine is Combine.SET else view + values)
        return
    (axis, mask), *others = indices.items()
    if not others and _is_mask(mask) and values.numel() == 1 and combine is Combine.SET:
        # This needs no list of positions, so it can be traced.
        spaced = mask.reshape(mask.shape + (1,) * (view.ndim - axis - mask.ndim))
        write(view, view.masked_fill(spaced, values.reshape(())))
        return
    rows = _rows(view, indices)
    rest, start = rows.table_shape[rows.batch_axes + 1 :], min(rows.picked_axes, default=0)
    values = _spread(values, (*rest[:start], *rows.positions.shape, *rest[start:]))
    values = movedim(values, rows.picked_axes, range(rows.positions.ndim))
    scatter = Scatter(combine, rows.batch_axes)
    if can_view(rows.source, rows.table_shape):
        scatter_into(scatter, _table(rows), rows.positions, values)
    else:
        updated = apply(scatter, _table(rows), rows.positions, values)
        write(rows.source, updated.view(rows.source.shape))


_ASSIGN = Entry(_assign, writes=True, only_moves=True, takes_sizes=True)


def _spread(values: Tensor, shape: Shape) -> Tensor:
    if values.shape == shape:
        return values
    try:
        return values.squeeze(range(values.ndim - len(shape))).expand(shape)
    except RuntimeError:
        raise RuntimeError(
            f"index assignment: cannot broadcast {describe(values)} to {list(shape)}"
        ) from None


@recorded(writes=True, only_moves=True)
def index_put_(
    input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    """`input[tuple(indices)] = values`. With `accumulate` it adds, and repeated indices add up."""
    check_same_dtype("index_put", input, values)
    key = tuple(slice(None) if index is None else index for index in indices)
    _assign(input, key, values, Combine.ADD if accumulate else Combine.SET)
    return input


index_put = on_a_copy(index_put_)
