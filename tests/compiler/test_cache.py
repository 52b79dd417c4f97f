"""The disk cache saves a second process from compiling, and never breaks a run."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from tests.compiler.graphs import RandomGraph, evaluate, execute
from treadle.compiler import cache
from treadle.compiler.cpu.target import current

SCRIPT = """
import sys, treadle
total = treadle.compile(lambda x: (x * 2).sum())(treadle.ones(100)).item()
print(total, "compiled" if "treadle.compiler.cpu.linker" in sys.modules else "loaded")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    return tmp_path / "code"


def start():
    return subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, text=True)


def finish(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output.strip()


def test_processes_fill_it_at_once_and_a_later_one_loads_from_it(folder):
    assert all(finish(process).startswith("200.0") for process in [start() for _ in range(3)])
    assert finish(start()) == "200.0 loaded"
    assert sys.platform == "win32" or folder.stat().st_mode & 0o777 == 0o700

    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:-100])
    assert finish(start()) == "200.0 compiled"
    assert finish(start()) == "200.0 loaded"


def test_an_entry_under_another_name_is_not_used(folder):
    cache.cached(b"one", lambda: b"first")
    (first,) = folder.iterdir()
    cache.cached(b"two", lambda: b"second")
    (second,) = set(folder.iterdir()) - {first}
    first.replace(second)
    assert cache.cached(b"two", lambda: b"rebuilt") == b"rebuilt"


def test_another_processor_has_entries_of_its_own(folder):
    case = RandomGraph(0)
    execute(case.graph, case.inputs)
    before = len(list(folder.iterdir()))
    actual = execute(case.graph, case.inputs, replace(current(), lanes=2))
    assert len(list(folder.iterdir())) == before + 2  # The image, and the index of kernels.
    np.testing.assert_array_equal(actual[0], evaluate(case.graph, case.inputs)[0])


def test_a_folder_that_cannot_be_made_is_done_without(folder):
    folder.write_text("a file is in the way")
    assert cache.cached(b"key", lambda: b"built") == b"built"


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_a_folder_that_others_can_write_to_is_not_trusted(folder):
    cache.cached(b"key", lambda: b"planted")
    folder.chmod(0o777)
    assert cache.cached(b"key", lambda: b"built") == b"built"


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    for number in range(10):
        cache.cached(bytes([number]), lambda: bytes(1000))
        for entry in folder.iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - 10))
    assert len(list(folder.iterdir())) == 3
    assert cache.cached(bytes([9]), lambda: b"rebuilt") == bytes(1000)
