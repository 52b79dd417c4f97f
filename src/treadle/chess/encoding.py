"""From a batch of records to the words that the training step takes, arranged for its speed."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from treadle import Tensor, nn
from treadle.chess import losses
from treadle.chess.architecture import Architecture
from treadle.chess.boards import SLOTS, as_words
from treadle.chess.data.files import OPAQUE
from treadle.chess.formats.positions import Array
from treadle.chess.networks import FeatureLayer, Network
from treadle.chess.threats import Threats

Encoder: TypeAlias = Callable[[Array], Tensor]

_CACHED_WEIGHTS = 1 << 19  # A table with fewer is read as quickly in any order.


def encoder(network: nn.Module, loss: losses.Loss) -> Encoder:
    """Chooses how a batch of records becomes the tensor that the training step takes.

    It lists the threats if the network uses them, and sorts the rows for speed where their order is
    known not to matter.
    """
    layers = [layer for layer in network.modules() if isinstance(layer, FeatureLayer)]
    sets = [features for layer in layers for features in (layer.features, layer.threats)]
    encode: Encoder = next((x.listed_after for x in sets if type(x) is Threats), as_words)
    if type(network) is not Network or getattr(loss, "__module__", None) != losses.__name__:
        return encode
    if not any(network.architecture.king_buckets) or network.l0.w.numel() < _CACHED_WEIGHTS:
        return encode
    king_keys = _king_sort_keys(network.architecture)
    return lambda records: encode(_sorted(records, king_keys))


def _king_sort_keys(architecture: Architecture) -> Array:
    """A sort key for each pair of king squares, which is equal where the two buckets are."""
    table = np.reshape(architecture.king_buckets, (8, -1))
    buckets = (table if table.size == 64 else np.hstack([table, table[:, ::-1]])).ravel()
    return 64 * np.minimum.outer(buckets, buckets) + np.maximum.outer(buckets, buckets)


def _sorted(records: Array, king_keys: Array) -> Array:
    """Sorts records so that neighbours share their king and output buckets, which stay in cache."""
    pieces = np.bitwise_count(records["occupancy"].view(np.uint64)).clip(max=SLOTS - 1)
    keys = 16 * king_keys[records["king"], records["other_king"]] + pieces // 2
    order = keys.astype(np.uint16).argsort(kind="stable")  # A radix sort, for this type.
    return records.view(OPAQUE).take(order).view(records.dtype)
