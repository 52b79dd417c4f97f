"""Replacing a file so that, whenever the process or the machine stops, it is old or new."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

DRAFT_SUFFIX = ".partial"


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` if the block ends without an error.

    Until then it is a hidden draft beside `path`, which only a killed process leaves behind.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        # Renaming would destroy a pipe or a device, and opening a folder gives the right error.
        with open(path, "wb") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    # The name is cut, so that the draft's fits wherever the target's does.
    draft = target.with_name(f".{target.name[:48]}.{os.urandom(6).hex()}{DRAFT_SUFFIX}")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(OSError):  # A new file, or a disk that has no permissions.
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(draft)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise
    _sync_folder(target.parent)


def _sync_folder(folder: Path) -> None:
    """Puts a rename on the disk. Windows and some network disks cannot, and it is made already."""
    with contextlib.suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
