"""The two containers that `torch.save` writes: a zip archive, and before 1.6 a run of pickles."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from treadle.core.devices import CPU, Device
from treadle.serialization import elements, pickles
from treadle.serialization.torch_objects import Storage, TorchObjects

_ZIP = b"PK\x03\x04"
_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_LEGACY_MAGIC, _LEGACY_VERSION = 0x1950A86A20F9469CFC6C, 1001
_LENGTH_BYTES = 8


def is_torch_file(start: bytes) -> bool:
    """Whether a file that starts so is an archive or a pickle.

    A safetensors file starts with a length, which may look like either, and then with JSON.
    """
    return start.startswith((_ZIP, *_PICKLES)) and not start.startswith(b"{", _LENGTH_BYTES)


def read(path: Path, device: Device) -> Any:
    """The object in the file, with its tensors on `device`."""
    with path.open("rb") as file:
        is_archive = file.read(len(_ZIP)) == _ZIP
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        try:
            if not is_archive:
                # Unlike a file, this does not reserve memory for a read beyond its end.
                return _read_legacy(io.BytesIO(file.read()), size, device)
            with zipfile.ZipFile(file) as archive:
                return _read_archive(archive, size, device)
        except (zipfile.BadZipFile, EOFError, OSError, LookupError, OverflowError) as error:
            raise ValueError(f"it is cut short or damaged ({error!r})") from None


class _Storages:
    """Makes each storage once, and no more of them than the file could hold."""

    def __init__(self, file_size: int, make: Callable[[str, str, int], np.ndarray]) -> None:
        self._unclaimed, self._make = file_size, make
        self.found: dict[str, tuple[str, Storage]] = {}

    def __call__(self, name: str, kind: str, length: int) -> Storage:
        if name not in self.found:
            self._unclaimed -= length * elements.stored_type(kind).itemsize
            if self._unclaimed < 0:
                raise ValueError("it is cut short: its tensors are larger than it is")
            self.found[name] = kind, Storage(self._make(name, kind, length))
        known_kind, storage = self.found[name]
        if len(storage.elements) != length or (length and known_kind != kind):
            raise ValueError(f"it gives the storage {name!r} two types or lengths")
        return storage if length else Storage(np.empty(0, elements.loaded_type(kind)))


def _read_archive(archive: zipfile.ZipFile, size: int, device: Device) -> Any:
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "data.pkl" not in entries:
        raise ValueError("it is a zip archive that torch.save did not write")
    if "constants.pkl" in entries:
        raise ValueError("it is a TorchScript program; save the model's state_dict() instead")

    def contents(name: str) -> bytes:
        entry = entries[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it is compressed, and torch.save does not compress")
        if entry.file_size != entry.compress_size or entry.file_size > size:
            raise ValueError(f"its entry {name!r} has an impossible size")
        return archive.read(entry)

    byte_order = contents("byteorder").decode() if "byteorder" in entries else "little"

    def make(name: str, kind: str, length: int) -> np.ndarray:
        if entries[f"data/{name}"].file_size != length * elements.stored_type(kind).itemsize:
            raise ValueError(f"the storage {name!r} does not have {length} elements")
        return elements.decode(contents(f"data/{name}"), kind, byte_order)

    objects = TorchObjects(_Storages(size, make), device)
    return pickles.read(io.BytesIO(contents("data.pkl")), objects)


def _read_legacy(file: io.BytesIO, size: int, device: Device) -> Any:
    storages = _Storages(size, lambda _, kind, length: np.zeros(length, elements.loaded_type(kind)))
    survey = TorchObjects(storages, CPU)
    for expected in _LEGACY_MAGIC, _LEGACY_VERSION:
        if type(found := pickles.read(file, survey)) is not int or found != expected:
            raise ValueError("it is a pickle that torch.save did not write")
    pickles.read(file, survey)  # It describes the machine. The data is always little-endian.
    # The elements follow the object, so a first reading only finds their types and lengths.
    start = file.tell()
    pickles.read(file, survey)
    names = pickles.read(file, survey)
    if type(names) is not list or {type(name) for name in names} - {str}:
        raise ValueError("its list of storages is malformed")
    if sorted(names) != sorted(storages.found):
        raise ValueError("its list of storages does not match its tensors")
    for kind, storage in map(storages.found.__getitem__, names):
        length = len(storage.elements)
        is_expected = file.read(_LENGTH_BYTES) == length.to_bytes(_LENGTH_BYTES, "little")
        wanted = length * elements.stored_type(kind).itemsize
        if not is_expected or len(raw := file.read(wanted)) != wanted:
            raise ValueError("it is cut short, or a storage has the wrong length")
        storage.elements[:] = elements.decode(raw, kind)
    file.seek(start)
    return pickles.read(file, TorchObjects(storages, device))
