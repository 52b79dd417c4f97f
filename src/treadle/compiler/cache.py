"""Compiled code on disk, so that a second run starts at once.

An entry is named by a digest of what it was built from and of the compiler's own source, and it
carries a checksum, because the loader would crash on a truncated object. Any trouble with the
cache only means compiling again.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import llvmlite
import platformdirs

MOST_BYTES = 256 << 20
MOST_ENTRIES = 2048
SUFFIX = ".treadle"


def cached(key: bytes, build: Callable[[], bytes]) -> bytes:
    """What is saved under `key`, or else the result of `build`, which is then saved."""
    if (content := load(key)) is None:
        save(key, content := build())
    return content


def load(key: bytes) -> bytes | None:
    """What was saved under `key`, if it is still there and whole."""
    if (path := _path(key)) is None:
        return None
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        checksum, content = entry[:32], entry[32:]
        if checksum == _checksum(path, content):
            path.touch()
            return content
    return None


def save(key: bytes, content: bytes) -> None:
    """Saves `content` under `key`, atomically. A failure is ignored."""
    if (path := _path(key)) is None:
        return
    with contextlib.suppress(OSError):
        is_new = not path.exists()
        handle, temporary = tempfile.mkstemp(SUFFIX, dir=path.parent)
        with open(handle, "wb") as file:
            file.write(_checksum(path, content) + content)
        os.replace(temporary, path)
        if is_new:
            _evict(path.parent)


def _path(key: bytes) -> Path | None:
    folder = _private_folder()
    return folder and folder / (hashlib.sha256(_compiler_digest() + key).hexdigest() + SUFFIX)


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _private_folder() -> Path | None:
    """The cache, unless someone else could put code in it."""
    root = os.environ.get("TREADLE_CACHE_DIR") or platformdirs.user_cache_dir("treadle")
    folder = Path(root, "code")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        return None
    return folder


def _evict(folder: Path) -> None:
    """Removes the entries that were used longest ago, down to the limits."""
    with os.scandir(folder) as listing:  # On Windows it brings each file's size and time along.
        entries = [(entry.stat(), entry.name) for entry in listing if entry.name.endswith(SUFFIX)]
    entries.sort(key=lambda entry: -entry[0].st_mtime)
    total = 0
    for count, (status, name) in enumerate(entries):
        total += status.st_size
        if total > MOST_BYTES or count >= MOST_ENTRIES:
            (folder / name).unlink(missing_ok=True)


@functools.cache
def _compiler_digest() -> bytes:
    digest = hashlib.sha256(f"{sys.version} {llvmlite.__version__}".encode())
    package = Path(__file__).parents[1]
    for folder in ("compiler", "core/primitives"):
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.digest()
