"""Replacing a file so that, whenever the process or the machine stops, it is old or new."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

TEMPORARY_SUFFIX = ".partial"

_READERS_BLOCK_RENAMES = os.name == "nt"
_READER_WAIT_SECONDS = 2.0
_RETRY_SECONDS = 0.02


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Opens a binary file that replaces `path` if the block ends without an error.

    Until then it is a hidden temporary file beside `path`, which only a killed process leaves
    behind. Windows cannot rename onto a file that is open. If a reader does not close it soon, the
    temporary file is copied over it instead, and is kept until the copy is on the disk.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        # Renaming would destroy a pipe or a device, and opening a folder gives the right error.
        with open(path, "wb") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    # The name is cut, so that the temporary one fits wherever the target's does.
    temporary = target.with_name(f".{target.name[:48]}.{os.urandom(6).hex()}{TEMPORARY_SUFFIX}")
    try:
        with open(temporary, "xb") as file:
            with contextlib.suppress(OSError):  # A new file, or a disk that has no permissions.
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        # Not emptied by opening, so that any refusal up to here leaves the old contents.
        held = None if _rename(temporary, target) else open(target, "r+b")  # noqa: SIM115
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(temporary)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise
    if held is not None:
        _overwrite(held, temporary)
    _sync_folder(target.parent)


def _rename(temporary: Path, target: Path) -> bool:
    """Renames the temporary file. False means that a reader kept the target open."""
    deadline = time.monotonic() + _READER_WAIT_SECONDS
    while True:
        try:
            os.replace(temporary, target)
        except PermissionError:
            if not _READERS_BLOCK_RENAMES:
                raise
            if time.monotonic() >= deadline:
                return False
            time.sleep(_RETRY_SECONDS)
        else:
            return True


def _overwrite(target: BinaryIO, temporary: Path) -> None:
    try:
        with target, temporary.open("rb") as source:
            target.truncate()  # So a half-written file is cut short, never a mix of old and new.
            shutil.copyfileobj(source, target)
            target.flush()
            os.fsync(target.fileno())
    except OSError as error:
        cause = f"{error.strerror}: it is open elsewhere; its new contents are kept in {temporary}"
        raise OSError(error.errno, cause, target.name) from error
    temporary.unlink()


def _sync_folder(folder: Path) -> None:
    """Puts a rename on the disk. Windows and some network disks cannot, and it is made already."""
    with contextlib.suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
