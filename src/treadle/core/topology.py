"""Counts the fast physical cores that this process may run on.

Compiled code gives each thread an equal share of a step. A thread on an efficiency core would hold
the others up, and two hyperthreads share one core's vector units, so neither adds to the count.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

# Arm's efficiency cores have less than this share of the fastest core's capacity, and its middle
# cores have more.
FAST_SHARE = 0.75
FULL_CAPACITY = 1024  # What Linux gives the fastest core.

# Windows' SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for a core: the record's size, the efficiency
# class, which is highest for the fastest cores, and the mask and group of its logical processors.
_WINDOWS_CORE = struct.Struct("<4xIxB22xQH")
_RELATION_PROCESSOR_CORE = 0
_SYSCTL_BYTES = 64


def fast_cores() -> int:
    """The count for this system, or that of its logical CPUs if it does not describe them."""
    count = 0
    if sys.platform == "win32":
        count = _windows_cores(*_ask_windows())
    elif sys.platform == "darwin":
        count = _macos_cores()
    elif hasattr(os, "sched_getaffinity"):
        count = _linux_cores(os.sched_getaffinity(0), Path("/sys/devices"))
    return count or os.cpu_count() or 1


def _linux_cores(allowed: set[int], devices: Path) -> int:
    def read(cpu: int, name: str) -> str:
        return _read(devices / f"system/cpu/cpu{cpu}/{name}")

    # Intel's hybrid processors list their efficiency cores, and Arm's give each core a capacity.
    cpus = allowed - set(_cpu_list(_read(devices / "cpu_atom/cpus"))) or allowed
    capacities = {cpu: int(read(cpu, "cpu_capacity") or FULL_CAPACITY) for cpu in cpus}
    least = FAST_SHARE * max(capacities.values())
    fast = [cpu for cpu in cpus if capacities[cpu] >= least]
    return len({read(cpu, "topology/thread_siblings_list") or cpu for cpu in fast})


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cpu_list(text: str) -> Iterator[int]:
    """The numbers in a list such as `0-3,8`."""
    for span in filter(None, text.split(",")):
        first, _, last = span.partition("-")
        yield from range(int(first), int(last or first) + 1)


def _macos_cores() -> int:
    """Levels are numbered from the fastest. Some chips have "Super" cores above "Performance"."""
    slower = itertools.takewhile(
        lambda level: _sysctl(f"hw.perflevel{level}.name") == b"Performance\0", itertools.count(1)
    )
    counts = [_sysctl(f"hw.perflevel{level}.physicalcpu") for level in (0, *slower)]
    return sum(int.from_bytes(count, sys.byteorder) for count in counts)


def _sysctl(name: str) -> bytes:
    """The value of one of macOS's kernel variables, or no bytes if it has no such variable."""
    value, size = ctypes.create_string_buffer(_SYSCTL_BYTES), ctypes.c_size_t(_SYSCTL_BYTES)
    sysctlbyname = ctypes.CDLL(None).sysctlbyname
    failed = sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _windows_cores(records: bytes, affinity: int) -> int:
    cores, start = [], 0
    while start < len(records):
        size, efficiency_class, mask, group = _WINDOWS_CORE.unpack_from(records, start)
        cores.append((efficiency_class, mask, group))
        start += size
    # A mask covers one group of up to 64 processors, and a process may run on several groups.
    has_groups = any(group for _, _, group in cores)
    classes = [class_ for class_, mask, _ in cores if has_groups or mask & affinity]
    return classes.count(max(classes, default=0))


if sys.platform == "win32":

    def _ask_windows() -> tuple[bytes, int]:
        """A record for each core, or none if the call fails, and the process's affinity mask."""
        kernel32 = ctypes.WinDLL("kernel32")
        describe, size = kernel32.GetLogicalProcessorInformationEx, ctypes.c_uint32(0)
        describe(_RELATION_PROCESSOR_CORE, None, ctypes.byref(size))
        records = ctypes.create_string_buffer(size.value)
        succeeded = describe(_RELATION_PROCESSOR_CORE, records, ctypes.byref(size))
        kernel32.GetCurrentProcess.restype = ctypes.c_void_p
        process = ctypes.c_void_p(kernel32.GetCurrentProcess())
        ours, systems = ctypes.c_size_t(), ctypes.c_size_t()
        kernel32.GetProcessAffinityMask(process, ctypes.byref(ours), ctypes.byref(systems))
        return records.raw[: size.value] if succeeded else b"", ours.value
