"""Decodes spans of files on all the threads, and all the ranks, that train on them.

The work comes in bursts between steps. Decoding during the steps would cost more: it takes turns
on a core with a part of the step, which the other parts then wait for.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeAlias

import treadle
from treadle import distributed
from treadle.chess.data.files import BULLETFORMAT, DataFile, Seed
from treadle.chess.formats.positions import Array

Blocks: TypeAlias = Iterator[Array]  # Of bulletformat records.

_BLOCKS_AHEAD = 64  # Of one span. That is all of it, unless it is a whole text or compressed file.


class Decoder:
    """Decodes spans of files ahead of their use, on a pool of threads.

    Several `ranks` share the work, so each must ask for the same blocks at the same point of its
    program.
    """

    def __init__(self, rank: int = 0, ranks: int = 1) -> None:
        self._rank, self._ranks = rank, ranks
        self._ahead: deque[tuple[Future[Blocks], int | None]] = deque()

    def decoded(self, spans: Iterable[tuple[DataFile, range, Seed]]) -> Iterator[Blocks]:
        """Each span's blocks, in order. The next spans are decoded while the caller uses them."""
        threads, numbered = treadle.get_num_threads(), enumerate(spans)
        helpers = ThreadPoolExecutor(threads, "treadle-chess")
        at_once = threads * self._ranks
        self._ahead = deque()
        ahead = self._ahead
        while True:
            if len(ahead) <= 1:
                for number, (file, span, seed) in itertools.islice(numbered, at_once):
                    # bulletformat is quicker to read than to send.
                    is_sent = self._ranks > 1 and file.format is not BULLETFORMAT
                    sender = number % self._ranks if is_sent else None
                    is_mine = sender in (None, self._rank)
                    blocks = file.records(span, seed=seed) if is_mine else iter(())
                    ahead.append((helpers.submit(_begun, blocks), sender))
            if not ahead:
                return
            future, sender = ahead.popleft()
            yield future.result() if sender is None else _sent(future.result(), sender)

    def rest(self) -> None:
        """Waits until no thread is decoding."""
        wait([future for future, _ in self._ahead])


def _begun(blocks: Blocks) -> Blocks:
    return itertools.chain(list(itertools.islice(blocks, _BLOCKS_AHEAD)), blocks)


def _sent(blocks: Blocks, sender: int) -> Blocks:
    """Broadcasts the blocks of rank `sender`, and yields them on every rank."""
    while True:
        parcel = [next(blocks, None)]
        distributed.broadcast_object_list(parcel, sender)
        if parcel[0] is None:
            return
        yield parcel[0]
