"""Takes a batch from a `TensorDataset` in one call per tensor, where PyTorch makes one per row."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate


def batch_of(fetcher: Any, rows: Any) -> list[torch.Tensor] | None:
    """What a loader's fetcher would give for these rows. None if it must find that itself."""
    if not fetcher.auto_collation or fetcher.collate_fn is not default_collate:
        return None
    dataset = fetcher.dataset
    while type(dataset) is Subset and _are_positions(rows, len(dataset.indices)):
        rows, dataset = list(map(dataset.indices.__getitem__, rows)), dataset.dataset
    if type(dataset) is not TensorDataset or not all(map(_is_plain, dataset.tensors)):
        return None
    if not _are_positions(rows, min(map(len, dataset.tensors), default=0)):
        return None
    index = torch.from_numpy(np.array(rows, np.int64))
    return [tensor.index_select(0, index) for tensor in dataset.tensors]


def _are_positions(rows: Any, length: int) -> bool:
    is_list = type(rows) is list and set(map(type, rows)) == {int}
    return is_list and min(rows) >= 0 and max(rows) < length


def _is_plain(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.is_nested:
        return False
    return tensor.is_cpu and tensor.layout is torch.strided and tensor.is_contiguous()
