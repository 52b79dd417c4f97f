"""The processes that train together. On its own a process is a team of one, and loads no MPI."""

from __future__ import annotations

from typing import Any

from treadle import Tensor, distributed
from treadle.distributed.collectives import broadcast_all, start_alike


class Team:
    def __init__(self, is_alone: bool = False) -> None:
        self.rank, self.size = 0, 1
        if is_alone:
            return
        if distributed.is_launched() and not distributed.is_initialized():
            distributed.init_process_group()
        if distributed.is_initialized():
            self.rank, self.size = distributed.get_rank(), distributed.get_world_size()

    def start_alike(self, tensors: list[Tensor]) -> None:
        if self.size > 1:
            start_alike(tensors)

    def follow_leader(self, tensors: list[Tensor]) -> None:
        if self.size > 1:
            broadcast_all(tensors)

    def from_leader(self, value: Any) -> Any:
        """The `value` of rank 0."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def from_all(self, value: Any) -> list[Any]:
        """The `value` of each rank. It waits for all of them."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values
