"""Batches of sequences that differ in length: padded to one length, or packed step by step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import treadle
from treadle import Tensor
from treadle.core.dispatch import apply, custom_gradient
from treadle.core.primitives import Gather, Pullbacks
from treadle.nn.functional.checks import mismatch
from treadle.nn.functional.padding import with_margins


def pad_sequence(
    sequences: Sequence[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stacks tensors of `(length, ...)`, each padded to the greatest length."""
    if padding_side not in ("left", "right"):
        raise RuntimeError(f"pad_sequence: padding_side cannot be {padding_side!r}")
    longest = max(map(len, sequences), default=0)
    padded = []
    for sequence in sequences:
        missing = longest - len(sequence)
        margin = (missing, 0) if padding_side == "left" else (0, missing)
        margins = [margin, *[(0, 0)] * (sequence.ndim - 1)]
        padded.append(with_margins(sequence, margins, value=padding_value))
    return treadle.stack(padded, 0 if batch_first else 1)


class PackedSequence(NamedTuple):
    """Time steps end to end. Each has only the sequences that are still running, longest first.

    Its shape depends on the lengths, so packing is for eager code.
    """

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        return self._replace(data=self.data.to(*args, **kwargs))


def _rearranged_vjp(result: Tensor, rows: Tensor, sources: Tensor, targets: Tensor) -> Pullbacks:
    return [lambda grad: _rearranged(grad, targets, sources), None, None]


@custom_gradient(_rearranged_vjp)
def _rearranged(rows: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    """The rows at `sources`, with zeros for -1. `targets` is the inverse, and spares a scatter."""
    return apply(Gather(), rows, sources)


class Packing(NamedTuple):
    """Where the rows of packed data lie in a padded batch of `(time, sequences)`, longest first."""

    running: Tensor  # Whether each place of the padded batch has a row.
    rows: Tensor  # The row at each place, or -1. The places are flattened.
    places: Tensor  # The place of each row.

    @staticmethod
    def of(sequence: PackedSequence) -> Packing:
        """The packing of a sequence. It reads `batch_sizes`."""
        sizes = sequence.batch_sizes.tolist()
        is_falling = sizes and sizes == sorted(sizes, reverse=True) and sizes[-1] >= 0
        if not is_falling or sum(sizes) != len(sequence.data):
            rule = "batch_sizes must be counts that never rise, and add up to the number of rows"
            raise RuntimeError(mismatch("PackedSequence", rule, data=sequence.data))
        running = np.arange(sizes[0]) < np.array(sizes)[:, None]
        rows = np.where(running.ravel(), running.cumsum() - 1, -1)
        arrays = running, rows, np.flatnonzero(running)
        return Packing(*[treadle.tensor(x, device=sequence.data.device) for x in arrays])

    def pad(self, data: Tensor) -> Tensor:
        """The padded batch, with zeros where no sequence is running."""
        return _rearranged(data, self.rows, self.places).unflatten(0, self.running.shape)

    def pack(self, padded: Tensor) -> Tensor:
        """The packed rows of a padded batch."""
        return _rearranged(padded.flatten(0, 1), self.places, self.rows)


def reordered(x: Tensor, axis: int, order: Tensor | None) -> Tensor:
    return x if order is None else x.index_select(axis, order)


def pack_padded_sequence(
    input: Tensor,
    lengths: Tensor | Sequence[int],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    name = "pack_padded_sequence"
    padded = input.transpose(0, 1) if batch_first else input
    counts = treadle.as_tensor(lengths, dtype=treadle.int64, device="cpu")
    if counts.shape != padded.shape[1:2] or counts.min() < 1 or counts.max() > len(padded):
        rule = "expected a length for each sequence, from 1 to the padded length"
        raise RuntimeError(mismatch(name, rule, input=input, lengths=counts))
    if enforce_sorted and (counts.diff() > 0).any():
        raise RuntimeError(f"{name}: lengths must not rise, unless enforce_sorted is False")
    order = None if enforce_sorted else counts.argsort(descending=True, stable=True)
    running = treadle.arange(counts.max()).unsqueeze(1) < reordered(counts, 0, order)
    data = reordered(padded, 1, order)[: len(running)][running]
    return PackedSequence(data, running.sum(1), order, None if order is None else order.argsort())


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    lengths = list(map(len, sequences))
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The padded batch, in its first order, and the length of each sequence."""
    data, batch_sizes, _, order = sequence
    missing = 0 if total_length is None else total_length - len(batch_sizes)
    if missing < 0:
        raise ValueError(f"pad_packed_sequence: total_length is below {len(batch_sizes)}")
    running = treadle.arange(batch_sizes[0]) < with_margins(batch_sizes, [(0, missing)])[:, None]
    padded = data.new_full((*running.shape, *data.shape[1:]), padding_value)
    padded = padded.index_put((running,), data)
    padded = padded.transpose(0, 1) if batch_first else padded
    return reordered(padded, 0 if batch_first else 1, order), reordered(running.sum(0), 0, order)
