"""A compiled graph as plain data. It holds no address, so another process can load it from disk."""

from __future__ import annotations

import marshal
from typing import NamedTuple

from treadle.compiler.graph import HostCall


class Image(NamedTuple):
    """The slots are the inputs, the outputs, the fixtures, the arena, a stamp, and the kernels."""

    objects: list[bytes]
    kernels: int
    table: bytes
    segments: list[int | HostCall]  # A native one is the place of its program in the table.
    fixtures: list[tuple[bytes, str]]
    arena_bytes: int
    workers: int

    def to_bytes(self) -> bytes:
        return marshal.dumps(tuple(self))

    @staticmethod
    def from_bytes(data: bytes) -> Image:
        return Image(*marshal.loads(data))
