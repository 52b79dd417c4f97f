"""The default number of threads counts fast physical cores, as each system describes them."""

import os
import struct
import sys

import pytest

from treadle.core import topology


def test_this_machine_has_a_plausible_count():
    assert 1 <= topology.fast_cores() <= os.cpu_count()


# Each logical CPU's siblings and capacity, and then Intel's list of efficiency cores.
HYPERTHREADED = [(f"{cpu % 4},{cpu % 4 + 4}", 1024) for cpu in range(8)], None
HYBRID = [(span, None) for span in ("0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7")], "4-6,7"
BIG_LITTLE = list(enumerate([380] * 4 + [870] * 3 + [1024])), None
UNDESCRIBED = [(None, None)] * 8, None


@pytest.mark.parametrize(
    ("machine", "allowed", "expected"),
    [
        (HYPERTHREADED, range(8), 4),
        (HYPERTHREADED, [0, 4], 1),
        (HYPERTHREADED, [0, 5], 2),
        (HYBRID, range(8), 2),
        (HYBRID, [1, 4, 5], 1),
        (HYBRID, [4, 5, 7], 3),
        (BIG_LITTLE, range(8), 4),
        (BIG_LITTLE, [0, 1], 2),
        (UNDESCRIBED, range(6), 6),
    ],
)
def test_linux(machine, allowed, expected, tmp_path):
    cpus, efficient = machine
    files = {"cpu_atom/cpus": efficient}
    for cpu, (siblings, capacity) in enumerate(cpus):
        files[f"system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
        files[f"system/cpu/cpu{cpu}/cpu_capacity"] = capacity
    for name, value in files.items():
        if value is not None:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")
    assert topology._linux_cores(set(allowed), tmp_path) == expected


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([("Performance", 4), ("Efficiency", 6)], 4),
        ([("Super", 6), ("Performance", 12)], 18),
        ([(None, 8), (None, 2)], 8),
        ([], 0),
    ],
)
def test_macos(levels, expected, monkeypatch):
    variables = {}
    for level, (name, cores) in enumerate(levels):
        variables[f"hw.perflevel{level}.physicalcpu"] = cores.to_bytes(4, sys.byteorder)
        if name:
            variables[f"hw.perflevel{level}.name"] = name.encode() + b"\0"
    monkeypatch.setattr(topology, "_sysctl", lambda name: variables.get(name, b""))
    assert topology._macos_cores() == expected


# Each core's efficiency class, mask and group.
WINDOWS_HYBRID = [(1, 0b11, 0), (1, 0b1100, 0), *((0, 1 << cpu, 0) for cpu in range(4, 8))]


@pytest.mark.parametrize(
    ("cores", "affinity", "expected"),
    [
        (WINDOWS_HYBRID, 0xFF, 2),
        (WINDOWS_HYBRID, 0x12, 1),
        (WINDOWS_HYBRID, 0x70, 3),
        ([(0, 0b11 << 2 * core, group) for group in (0, 1) for core in range(32)], 0, 64),
        ([], 0xFF, 0),
    ],
)
def test_windows(cores, affinity, expected):
    records = b"".join(
        struct.pack("<IIBB20xHQH6x", 0, 48, mask.bit_count() > 1, class_, 1, mask, group)
        for class_, mask, group in cores
    )
    assert topology._windows_cores(records, affinity) == expected
