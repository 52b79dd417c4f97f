"""Saving over a file that a reader holds open, which Windows cannot do by renaming."""

import errno
import os
import threading

import pytest

import treadle
from treadle.serialization import atomic


@pytest.fixture
def path(tmp_path):
    treadle.save("old" * 100, tmp_path / "state")
    return tmp_path / "state"


@pytest.fixture
def reader(path, monkeypatch):
    """An open file, with Windows's rule imitated on other systems."""
    rename = os.replace

    def rename_unless_open(source, target):
        if not file.closed:
            raise PermissionError(errno.EACCES, "Access is denied", os.fspath(source))
        rename(source, target)

    if os.name != "nt":
        monkeypatch.setattr(atomic, "_READERS_BLOCK_RENAMES", True)
        monkeypatch.setattr(os, "replace", rename_unless_open)
    with path.open("rb") as file:
        yield file


def test_a_brief_reader_sees_the_old_file_whole(path, reader):
    seen = []
    timer = threading.Timer(0.1, lambda: (seen.append(treadle.load(reader)), reader.close()))
    timer.start()
    treadle.save("new", path)
    timer.join()
    assert (seen, treadle.load(path)) == (["old" * 100], "new")


def test_a_reader_that_stays_does_not_stop_the_save(path, reader, monkeypatch):
    monkeypatch.setattr(atomic, "_READER_WAIT_SECONDS", 0)
    treadle.save("new", path)
    assert (treadle.load(path), list(path.parent.iterdir())) == ("new", [path])


def test_a_failed_copy_keeps_the_new_contents(path, reader, monkeypatch):
    def fill_the_disk(source, target):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(atomic, "_READER_WAIT_SECONDS", 0)
    monkeypatch.setattr(atomic.shutil, "copyfileobj", fill_the_disk)
    with pytest.raises(OSError, match="kept in") as caught:
        treadle.save("new", path)
    [draft] = path.parent.glob("*.partial")
    assert draft.name in str(caught.value)
    assert treadle.load(draft) == "new"
