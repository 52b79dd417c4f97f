"""Gradients of a table that name only the rows that were looked up.

Their shapes depend on the number of look-ups and not on which rows those hit, so they trace.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from treadle.core.dispatch import apply, custom_gradient
from treadle.core.mutation import scatter_into
from treadle.core.primitives import (
    ArgSort,
    Combine,
    Concatenate,
    Gather,
    Iota,
    Saving,
    Scan,
    Scatter,
)

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

Gradient: TypeAlias = "Tensor | SparseRows"


class SparseRows(NamedTuple):
    """A table of `height` rows, all zero but that `rows[i]` is added to row `indices[i]`.

    An index may repeat, and -1 marks an empty slot.
    """

    indices: Tensor
    rows: Tensor
    height: int

    @property
    def is_sparse(self) -> bool:
        return True

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.height, *self.rows.shape[1:])

    def to_dense(self) -> Tensor:
        return self.added_to(self.rows._zeros(self.shape))

    def added_to(self, table: Tensor) -> Tensor:
        return apply(Scatter(Combine.ADD), table, self.indices, self.rows)

    def coalesce(self) -> SparseRows:
        """The same table with each index named once. Slots that this frees are left empty."""
        order = apply(ArgSort(0), self.indices)
        ascending = apply(Gather(), self.indices, order)
        # Slot 0 has no predecessor, and is compared with itself.
        before = apply(
            Gather(), ascending, (apply(Iota(order.shape[0], device=order.device)) - 1).clamp(min=0)
        )
        slots = apply(Scan(Combine.ADD, 0), (ascending != before).long())
        indices = apply(Scatter(Combine.SET), ascending.new_full(order.shape, -1), slots, ascending)
        merged = SparseRows(slots, apply(Gather(), self.rows, order), order.shape[0])
        return SparseRows(indices, merged.to_dense(), self.height)


def add_gradients(first: Gradient, second: Gradient) -> Gradient:
    """The sum, which is sparse if both are."""
    if not isinstance(first, SparseRows):
        return second.added_to(first) if isinstance(second, SparseRows) else first + second
    if not isinstance(second, SparseRows):
        return first.added_to(second)
    join = Concatenate(0)
    indices = apply(join, first.indices, second.indices)
    return SparseRows(indices, apply(join, first.rows, second.rows), first.height)


def _gather_rows_vjp(
    result: Tensor, table: Tensor, index: Tensor, padding_idx: int | None = None
) -> list[Any]:
    height, *features = table.shape

    def to_table(grad: Tensor) -> SparseRows:
        indices = index.long().flatten()
        if padding_idx is not None:
            indices = indices.masked_fill(indices == padding_idx, -1)
        # Copies, because the caller may refill its index before the optimizer reads this one.
        return SparseRows(
            indices.clone(), grad.reshape(indices.shape[0], *features).clone(), height
        )

    return [Saving([index], to_table), None]


@custom_gradient(_gather_rows_vjp)
def gather_rows(table: Tensor, index: Tensor, *, padding_idx: int | None = None) -> Tensor:
    """`Gather`, but a leaf table's gradient is `SparseRows`, without row `padding_idx`."""
    return apply(Gather(), table, index)


def set_rows(table: Tensor, indices: Tensor, rows: Tensor) -> None:
    """Overwrites the named rows, in time that does not depend on the others."""
    scatter_into(Scatter(Combine.SET), table, indices, rows)
