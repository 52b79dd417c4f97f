"""A graph compiled for a GPU, as plain data that another process can load from disk."""

from __future__ import annotations

from typing import NamedTuple

from treadle.compiler.graph import HostCall

WORD = 8


class Image(NamedTuple):
    """The PTX of a program, and the layout of its header.

    Each kernel takes one argument: the address of the header, in device memory. A header holds the
    addresses of the inputs, the outputs, the workspace and the failure flag; then the inputs that
    come from the CPU; then the fixtures. Each call sends all but the fixtures anew, so that a CUDA
    graph of the kernels never changes.
    """

    ptx: str
    steps: list[int | HostCall]  # Step `n` is kernel `phase_n`, with this many blocks.
    uploads: list[tuple[int, int, int]]  # An input's position, offset in the header and size.
    sent_bytes: int
    fixtures: bytes  # They end with a witness for each check.
    workspace_bytes: int
    repeats: bool  # Whether it is free of atomics on floats, whose order changes their rounding.
