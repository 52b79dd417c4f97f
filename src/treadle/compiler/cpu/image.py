"""A compiled graph as plain data. It holds no address, so another process can load it from disk."""

from __future__ import annotations

import marshal
from typing import NamedTuple

from treadle.compiler.graph import HostCall


class Function(NamedTuple):
    """The machine code of the template with this digest: a symbol, in an object that has others."""

    digest: bytes
    object_code: bytes
    symbol: str


class Image(NamedTuple):
    """All that is needed to load a program.

    Its slots are the inputs, the outputs, the fixtures, the arena, the profiler's stamp function,
    and the kernels.
    """

    functions: list[Function]
    table: bytes
    segments: list[int | HostCall]  # A native one is the place of its program in the table.
    fixtures: list[tuple[bytes, str]]
    arena_bytes: int
    workers: int

    @property
    def kernels(self) -> int:
        return len(self.functions)

    @property
    def objects(self) -> list[bytes]:
        return list(dict.fromkeys(function.object_code for function in self.functions))

    def to_bytes(self) -> bytes:
        """The image for the disk cache. `marshal` writes object code that is shared only once."""
        return marshal.dumps((list(map(tuple, self.functions)), *self[1:]))

    @staticmethod
    def from_bytes(data: bytes) -> Image:
        functions, *rest = marshal.loads(data)
        return Image([Function(*each) for each in functions], *rest)
