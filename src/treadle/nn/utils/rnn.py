"""Batches of sequences that differ in length: padded to one length, or packed step by step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import treadle
from treadle import Tensor
from treadle.core import short
from treadle.core.devices import Device
from treadle.core.dispatch import apply, custom_gradient
from treadle.core.execution import at_once
from treadle.core.functions.promotion import convert
from treadle.core.primitives import Gather, Pullbacks, Saving
from treadle.core.recording import note_size, recorded
from treadle.core.state import wrap
from treadle.nn.functional.checks import mismatch
from treadle.nn.functional.padding import with_margins

__all__ = [
    "PackedSequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
]


def pad_sequence(
    sequences: Sequence[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stacks tensors of shape `(length, ...)`, each padded to the greatest length.

    The result is `(longest, batch, ...)`, or with `batch_first` `(batch, longest, ...)`.

    Examples:
        >>> sequences = [treadle.tensor([1, 2, 3]), treadle.tensor([4])]
        >>> nn.utils.rnn.pad_sequence(sequences, batch_first=True)
        tensor([[1, 2, 3],
                [4, 0, 0]])
    """
    if padding_side not in ("left", "right"):
        raise RuntimeError(f"pad_sequence: padding_side cannot be {padding_side!r}")
    return _pad(list(sequences), bool(batch_first), padding_value, padding_side == "left")


def _pad_at_hand(sequences: list[Tensor], batch_first: bool, value: float, on_left: bool) -> Any:
    """The short path of `_pad`, for the batches that a data loader collates."""
    arrays = [short.plain(sequence) for sequence in sequences]
    kinds = {None if x is None or not x.ndim else (x.shape[1:], x.dtype) for x in arrays}
    if len(kinds) != 1 or None in kinds:
        return NotImplemented
    longest = max(map(len, arrays))
    leading = (len(arrays), longest) if batch_first else (longest, len(arrays))
    filler = at_once(convert, value, sequences[0].dtype)._data
    padded = np.full((*leading, *arrays[0].shape[1:]), filler)
    for row, array in zip(padded if batch_first else padded.swapaxes(0, 1), arrays):
        start = longest - len(array) if on_left else 0
        row[start : start + len(array)] = array
    return wrap(padded)


@recorded(only_moves=True, short=_pad_at_hand)
def _pad(sequences: list[Tensor], batch_first: bool, value: float, on_left: bool) -> Tensor:
    longest = max(map(len, sequences), default=0)
    padded = []
    for sequence in sequences:
        missing = longest - len(sequence)
        margin = (missing, 0) if on_left else (0, missing)
        margins = [margin, *[(0, 0)] * (sequence.ndim - 1)]
        padded.append(with_margins(sequence, margins, value=value))
    return treadle.stack(padded, 0 if batch_first else 1)


class PackedSequence(NamedTuple):
    """A batch of sequences without their padding, which a recurrent layer takes as its input.

    `data` holds the time steps end to end. Step `t` has a row for each of the `batch_sizes[t]`
    sequences that are still running, longest first. The indices map between that order and the
    batch's own. Make one with `pack_padded_sequence` or `pack_sequence`.
    """

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        """A packed sequence whose data is moved or converted as by `Tensor.to`."""
        return self._replace(data=self.data.to(*args, **kwargs))


def _rearranged_vjp(result: Tensor, rows: Tensor, sources: Tensor, targets: Tensor) -> Pullbacks:
    return [
        Saving([sources, targets], lambda grad: _rearranged(grad, targets, sources)),
        None,
        None,
    ]


@custom_gradient(_rearranged_vjp)
def _rearranged(rows: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    """The rows at `sources`, with zeros for -1. `targets` is the inverse, and spares a scatter."""
    return apply(Gather(), rows, sources)


class Packing(NamedTuple):
    """Where the rows of packed data lie in a padded batch."""

    rows: Tensor  # The row at each place of the batch's first two axes, or -1.
    places: Tensor  # The place of each row, with those axes flattened.

    @staticmethod
    def of(
        sequence: PackedSequence, batch_first: bool = False, length: int | None = None
    ) -> Packing:
        """The packing of `sequence`, for a batch in its original order, padded to `length`.

        It reads the values of `batch_sizes`.
        """
        data, batch_sizes, _, unsorted = sequence
        sizes = batch_sizes.tolist()
        order = None if unsorted is None else unsorted.tolist()
        is_falling = sizes and sizes == sorted(sizes, reverse=True) and sizes[-1] >= 0
        if not is_falling or sum(sizes) != len(data):
            rule = "batch_sizes must be counts that never rise, and add up to the number of rows"
            raise RuntimeError(mismatch("PackedSequence", rule, data=data))
        if order is not None and sorted(order) != list(range(sizes[0])):
            raise RuntimeError("PackedSequence: unsorted_indices must name each sequence once")
        return _packing(sizes, order, batch_first, length or len(sizes), data.device)

    def running(self, trailing_axes: int) -> Tensor:
        """Whether each place has a row, with more axes to broadcast along."""
        return (self.rows >= 0).view(*self.rows.shape, *[1] * trailing_axes)

    def pad(self, data: Tensor) -> Tensor:
        """The padded batch, with zeros where no sequence is running."""
        return _rearranged(data, self.rows.flatten(), self.places).unflatten(0, self.rows.shape)

    def pack(self, padded: Tensor) -> Tensor:
        """The packed rows of a padded batch."""
        return _rearranged(padded.flatten(0, 1), self.places, self.rows.flatten())


def _packing(
    sizes: list[int], unsorted: list[int] | None, batch_first: bool, length: int, device: Device
) -> Packing:
    for size in length, sum(sizes), length * sizes[0]:
        note_size(size)
    ranks = np.arange(sizes[0]) if unsorted is None else np.array(unsorted, np.int64)
    counts = np.array([*sizes, *[0] * (length - len(sizes))])[:, None]
    rows = np.where(ranks < counts, counts.cumsum(0) - counts + ranks, -1)
    rows = np.ascontiguousarray(rows.T if batch_first else rows)
    places = np.empty(sum(sizes), np.int64)
    places[rows[rows >= 0]] = np.flatnonzero(rows >= 0)
    return Packing(treadle.tensor(rows, device=device), treadle.tensor(places, device=device))


def pack_padded_sequence(
    input: Tensor,
    lengths: Tensor | Sequence[int],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    """Packs a padded batch of `(steps, batch, ...)`, given the length of each sequence.

    A recurrent layer then stops each sequence at its own end. The lengths must not rise, unless
    `enforce_sorted` is false. `batch_first` swaps the input's first two axes.
    """
    name = "pack_padded_sequence"
    given = treadle.as_tensor(lengths, dtype=treadle.int64, device="cpu")
    counts = np.array(given.tolist(), np.int64)
    steps, batch = input.shape[batch_first], input.shape[not batch_first]
    if counts.shape != (batch,) or not batch or counts.min() < 1 or counts.max() > steps:
        rule = "expected a length for each sequence, from 1 to the padded length"
        raise RuntimeError(mismatch(name, rule, input=input, lengths=given))
    if enforce_sorted and (np.diff(counts) > 0).any():
        raise RuntimeError(f"{name}: lengths must not rise, unless enforce_sorted is False")
    sizes = (np.arange(counts.max())[:, None] < counts).sum(1).tolist()
    order = np.argsort(-counts, kind="stable")
    unsorted = order.argsort().tolist()
    data = _packing(sizes, unsorted, batch_first, steps, input.device).pack(input)
    indices = [] if enforce_sorted else [order.tolist(), unsorted]
    return PackedSequence(data, *[treadle.tensor(x) for x in (sizes, *indices)])


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Packs tensors of shape `(length, ...)`, longest first unless `enforce_sorted` is false."""
    lengths = list(map(len, sequences))
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Undoes `pack_padded_sequence`: returns the padded batch, in its own order, and the lengths.

    `total_length` pads to that many steps, and not just to the longest sequence.
    """
    data, batch_sizes, *_ = sequence
    if total_length is not None and total_length < len(batch_sizes):
        raise ValueError(f"pad_packed_sequence: total_length is below {len(batch_sizes)}")
    packing = Packing.of(sequence, batch_first, total_length)
    padded = packing.pad(data)
    if padding_value != 0:
        padded = padded.masked_fill(~packing.running(data.ndim - 1), padding_value)
    ranks = treadle.arange(packing.rows.shape[not batch_first])
    if sequence.unsorted_indices is not None:
        ranks = sequence.unsorted_indices.cpu()
    return padded, (ranks < batch_sizes.unsqueeze(1)).sum(0)
