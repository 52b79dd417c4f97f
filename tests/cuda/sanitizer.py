"""Looks for what compute-sanitizer does, in a log of every access that a simulated kernel makes.

Threads that take turns can give the right answer in spite of a race, and a CPU forgives a
misaligned access. So those are found from the addresses, whatever the values come out as.
"""

import re

import numpy as np

MOST_ACCESSES = 1 << 24
# A round is one block's run from a barrier to the next. No two blocks share its number.
_FIELDS = {"address": "i8", "block": "i4", "round": "i4", "thread": "i4"}
ACCESS = np.dtype([*_FIELDS.items(), ("size", "u1"), ("kind", "u1"), ("space", "u1")], align=True)
READ, WRITE, ATOMIC = 1, 2, 4
GLOBAL, SHARED = 1, 3

_TYPE = r"(?:<(?P<lanes>\d+) x )?(?P<type>float|double|ptr|i\d+)"
_POINTER = r'ptr addrspace\((?P<space>\d)\) (?P<pointer>[%@](?:"[^"]+"|\w+))'
_INSTRUCTIONS = {
    READ: re.compile(rf"= load {_TYPE}.*?, {_POINTER}"),
    WRITE: re.compile(rf"store {_TYPE}.*?, {_POINTER}"),
    ATOMIC: re.compile(rf"= (?:atomicrmw \w+|cmpxchg) {_POINTER}, {_TYPE}"),
}
_BYTES = {"float": 4, "double": 8, "ptr": 8, "i8": 1, "i16": 2, "i32": 4, "i64": 8}


def instrumented(source):
    """The IR, with a call before each access. Tables of constants have no address space."""

    def logged(line):
        kind, found = next((k, m) for k, x in _INSTRUCTIONS.items() if (m := x.search(line[0])))
        size = _BYTES[found["type"]] * int(found["lanes"] or 1)
        arguments = f"ptr {found['pointer']}, i8 {size}, i8 {kind}, i8 {found['space']}"
        return f"  call void @simulated.access({arguments})\n{line[0]}"

    source = re.sub(r"(?m)^ +(\S+ = )?(load|store|atomicrmw|cmpxchg) .*addrspace.*", logged, source)
    return source + "\ndeclare void @simulated.access(ptr, i8, i8, i8)"


def check(log, allocations, shared):
    """`allocations` gives sizes by address, and `shared` is the address and size of a block's."""
    assert not (log["address"] % log["size"]).any(), "an access is misaligned"
    for space, ranges in (GLOBAL, sorted(allocations.items())), (SHARED, [shared]):
        own, (starts, sizes) = log[log["space"] == space], np.array([(0, 0), *ranges]).T
        ends = (starts + sizes)[np.searchsorted(starts, own["address"], "right") - 1]
        assert (own["address"] + own["size"] <= ends).all(), "an access is out of bounds"
        if len(own):
            own = _in_equal_pieces(own)
            assert not _races(own, "thread", "round"), "threads race between two barriers"
            assert space == SHARED or not _races(own, "block"), "blocks race within a launch"


def _in_equal_pieces(log):
    """Accesses that overlap then have equal addresses. What is only ever read is left out."""
    changed = np.unique(log["address"][log["kind"] != READ] >> 4)
    log = log[np.isin(log["address"] >> 4, changed)]
    size = int(log["size"].min(initial=16))
    counts = log["size"] // size
    pieces = np.repeat(log, counts)
    firsts = np.repeat(np.cumsum(counts, dtype=np.int64) - counts, counts)
    pieces["address"] += (np.arange(len(pieces)) - firsts) * size
    return pieces


def _races(log, actor, period=None):
    """Whether two actors touch one address in one period, and not both to read or by atomics."""
    log = log[np.argsort(log["address"], kind="stable")]
    is_new = np.diff(log["address"], prepend=-1) != 0
    if period:
        is_new |= np.diff(log[period], prepend=-1) != 0
    starts = np.flatnonzero(is_new)
    kinds = np.bitwise_or.reduceat(log["kind"], starts)
    is_contended = np.minimum.reduceat(log[actor], starts) < np.maximum.reduceat(log[actor], starts)
    return (is_contended & (kinds != READ) & (kinds != ATOMIC)).any()
