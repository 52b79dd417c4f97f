"""Where the elements of each buffer lie.

A layout is row-major with one dimension moved innermost: the one that goes across the lanes.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from treadle.compiler.loops.kernels import Strides
from treadle.compiler.loops.nests import CHUNK, Buffer
from treadle.compiler.schedule import tuning
from treadle.compiler.schedule.arena import round_up
from treadle.compiler.schedule.regions import Schedule
from treadle.core.memory import CACHE_LINE
from treadle.core.primitives import Shape


@dataclass
class Layouts:
    innermost: dict[Buffer, int] = field(default_factory=dict)
    # The buffers that live in a worker's scratch memory, and the shapes that they have there.
    scratch: dict[Buffer, Shape] = field(default_factory=dict)
    unpadded: set[Buffer] = field(default_factory=set)  # If their last dimension is innermost.
    packed: set[Buffer] = field(default_factory=set)  # Those of tiles whose rows are not padded.
    # Copies of bfloat16 in which each two neighbours along a dimension lie together.
    paired: dict[Buffer, int] = field(default_factory=dict)
    evened: dict[Buffer, int] = field(default_factory=dict)  # With room for a last, whole pair.

    def home(self, buffer: Buffer) -> int | None:
        """The innermost dimension, or None if that is still open."""
        if buffer.row_major or len(buffer.shape) - buffer.per_chunk <= 1:
            return len(buffer.shape) - 1
        return self.innermost.get(buffer)

    def strides(
        self, buffer: Buffer, innermost: int | None = None, paired: int | None = None
    ) -> Strides:
        """In bytes. Given `innermost` or `paired`, those of a copy with that layout.

        The stride of a paired dimension holds for even indices only.
        """
        return self._measure(buffer, innermost, paired)[1:]

    def traits(self, buffer: Buffer) -> Hashable:
        """All that the strides of the buffer, and of its copies, depend on."""
        kinds = buffer.dtype, buffer.row_major, buffer.per_chunk, buffer in self.unpadded
        return (
            buffer.shape,
            self.scratch.get(buffer),
            self.innermost.get(buffer),
            kinds,
            buffer in self.packed,
        )

    def allocated_shape(self, buffer: Buffer) -> Shape:
        shape = self.scratch.get(buffer, buffer.shape)
        if (evened := self.evened.get(buffer)) is None:
            return shape
        return tuple(round_up(n, 2) if d == evened else n for d, n in enumerate(shape))

    def nbytes(self, buffer: Buffer) -> int:
        return self._measure(buffer, None, None)[0]

    def _measure(
        self, buffer: Buffer, innermost: int | None, paired: int | None
    ) -> tuple[int, ...]:
        if not buffer.shape:
            return (buffer.dtype.itemsize,)
        home = self.home(buffer)
        if innermost is None:
            innermost = len(buffer.shape) - 1 if home is None else home
        shape = self.allocated_shape(buffer)
        itemsize = buffer.dtype.itemsize
        if (paired := self.paired.get(buffer, paired)) is not None:
            shape, itemsize = tuple(-(-n // (1 + (d == paired))) for d, n in enumerate(shape)), 4
        is_unpadded = buffer in self.unpadded and innermost == len(shape) - 1
        if is_unpadded or (buffer.row_major and innermost == home):
            slack = 0.0
        elif buffer in self.scratch and len(shape) > 2 and innermost < len(shape) - 1:
            # Windows revisit channels, and a load waits for any store that it overlaps.
            slack = 1 if buffer in self.packed else tuning.MOST_PADDING
        else:
            lines = shape[innermost] * itemsize / CACHE_LINE
            slack = tuning.MOST_PADDING if lines >= tuning.SHORTEST_PADDED_LINES else 1
        sizes = _size_and_strides(shape, itemsize, innermost, slack, buffer.per_chunk)
        if paired is None:
            return sizes
        return tuple(size // (1 + (d == paired)) for d, size in enumerate(sizes, -1))


def gradients_of_ragged_rows(schedule: Schedule) -> set[Buffer]:
    """What is read to update a matrix in place, if the matrix's rows are not whole cache lines.

    Laid out like the matrix, these let the update be one flat loop. Row by row it takes three times
    as long, since each row's first load waits for the masked store that ends the row before.
    """
    passes: dict[Buffer, float] = defaultdict(float)
    found: set[Buffer] = set()
    for region in itertools.chain(*schedule.phases):
        for nest in region.nests:
            for access in nest.accesses:
                size = max(access.buffer.nbytes // access.dtype.itemsize, 1)
                if access.lookups:
                    passes[access.buffer] += nest.points / size
                elif CHUNK in access.axes:
                    passes[access.buffer] += region.tiling.tiles_per_chunk
                elif access in nest.reads:
                    passes[access.buffer] += nest.points / size
            for write in nest.writes if nest.is_elementwise else ():
                matrix = write.buffer
                if matrix in schedule.lowered.stores and _has_ragged_rows(matrix):
                    rank = len(matrix.shape)
                    read = (x.buffer for x in nest.reads)
                    found.update(x for x in read if x.shape[-rank:] == matrix.shape)
    return {x for x in found if x.slot is None and passes[x] <= tuning.MOST_UNPADDED_PASSES}


def _has_ragged_rows(buffer: Buffer) -> bool:
    return len(buffer.shape) > 1 and buffer.shape[-1] * buffer.dtype.itemsize % CACHE_LINE != 0


@functools.lru_cache(maxsize=4096)
def _size_and_strides(
    shape: Shape, itemsize: int, innermost: int, slack: float, per_chunk: bool
) -> tuple[int, ...]:
    """Rows are padded to whole cache lines, if that makes them at most `slack` times as long."""
    strides = [0] * len(shape)
    step = itemsize
    for dimension in sorted(range(len(shape)), key=lambda d: (d != innermost, -d)):
        if step == shape[innermost] * itemsize and round_up(step, CACHE_LINE) <= slack * step:
            step = round_up(step, CACHE_LINE)
        if per_chunk and dimension == 0:  # No two threads write to one line, or to a pair.
            step = round_up(step, 2 * CACHE_LINE)
        elif slack and step % tuning.CONFLICT_BYTES == 0:
            step += CACHE_LINE
        strides[dimension] = step
        step *= shape[dimension]
    return step, *strides
