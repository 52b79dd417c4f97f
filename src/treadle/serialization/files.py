"""`save` and `load`: tensors go in a safetensors file, and all else in its metadata."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy

from treadle.core.devices import Device, DeviceLike, OutOfMemoryError, resolve
from treadle.core.functions.creation import from_numpy
from treadle.core.kinds import numpy_bfloat16
from treadle.core.tensor import Tensor
from treadle.serialization import elements, outline, torch_files
from treadle.serialization.atomic import atomic_write

File: TypeAlias = str | os.PathLike[str] | IO[bytes]

_METADATA_KEY = "treadle"
_NUMPY_TYPES = {"BOOL", "U8", "U16", "U32", "U64", "I8", "I16", "I32", "I64", "F16", "F32", "F64"}
_SNIFFED_BYTES = 16


def save(obj: object, f: File) -> None:
    """Writes tensors, modules and plain values, in dicts, lists and tuples, to a path or a file.

    A path holds its old contents or the new, whatever happens meanwhile.

    Examples:
        >>> treadle.save({"weights": treadle.ones(2), "epoch": 3}, "state.pt")
        >>> treadle.load("state.pt")
        {'weights': tensor([1., 1.]), 'epoch': 3}
    """
    splitter = outline.Splitter()
    described = splitter.outline(obj)
    header = {"version": splitter.version, "outline": described}
    metadata = json.dumps(header, separators=(",", ":"))
    try:
        contents = safetensors.numpy.save(splitter.arrays, {_METADATA_KEY: metadata})
    except safetensors.SafetensorError as error:
        raise ValueError(f"save: {error}; keep long lists of numbers in tensors") from None
    write(contents, f)


def write(contents: bytes, f: File) -> None:
    if isinstance(f, str | os.PathLike):
        with atomic_write(f) as file:
            file.write(contents)
    else:
        f.write(contents)


def load(
    f: File, map_location: Any = None, *, weights_only: bool | None = None, mmap: bool | None = None
) -> Any:
    """Reads what `save` or `torch.save` wrote, or any safetensors file as a dict of tensors.

    Tensors go to the CPU unless `map_location` says otherwise. A whole module needs
    `weights_only=False` or `safe_globals`. No file can run code, and `mmap` changes no result.
    """
    device = resolve("load", _destination(map_location))
    return _reading(f, lambda path: _read_object(path, device, weights_only))


def load_flat(f: File, device: DeviceLike | None = None) -> dict[str, Tensor]:
    """The tensors of a safetensors file by name, whatever its metadata says."""
    destination = resolve("load", device)
    return _reading(f, lambda path: _as_tensors(_read_arrays(path)[0], destination))


def _destination(map_location: Any) -> DeviceLike | None:
    """Where `map_location` sends a tensor that was saved from the CPU, as all are."""
    if callable(map_location):
        moved = map_location(from_numpy(np.empty(0, np.uint8)), "cpu")
        return None if moved is None else moved.device
    return map_location.get("cpu") if isinstance(map_location, Mapping) else map_location


def _reading(f: File, read: Callable[[Path], Any]) -> Any:
    if isinstance(f, str | os.PathLike):
        return _naming_faults(read, Path(f), os.fspath(f))
    with tempfile.TemporaryDirectory() as folder:  # safetensors gives the metadata only of paths.
        path = Path(folder, "copy")
        with path.open("wb") as copy:
            shutil.copyfileobj(f, copy)
        return _naming_faults(read, path, str(getattr(f, "name", type(f).__name__)))


def _naming_faults(read: Callable[[Path], Any], path: Path, name: str) -> Any:
    try:
        return read(path)
    except OutOfMemoryError:
        raise
    except safetensors.SafetensorError as error:
        cause = f"it is cut short, or not safetensors ({error})"
    except KeyError as error:
        cause = f"it lacks the entry {error}"
    except (TypeError, ValueError, RuntimeError) as error:
        cause = str(error)
    raise RuntimeError(f"load: cannot read {name}: {cause}")


def _read_object(path: Path, device: Device, weights_only: bool | None) -> Any:
    with path.open("rb") as file:
        start = file.read(_SNIFFED_BYTES)
    if torch_files.is_torch_file(start):
        return torch_files.read(path, device)
    arrays, metadata = _read_arrays(path)
    if metadata is None:
        return _as_tensors(arrays, device)
    header = json.loads(metadata)
    if (version := header["version"]) not in range(1, outline.LATEST_VERSION + 1):
        raise ValueError(
            f"its format is version {version}, and this treadle reads 1 to {outline.LATEST_VERSION}"
        )
    return outline.Joiner(arrays, device, weights_only).join(header["outline"])


def _read_arrays(path: Path) -> tuple[dict[str, np.ndarray], str | None]:
    """The arrays, and our metadata. Opening checks the header's sizes against the file's."""
    arrays = {}
    # Not mapped: a mapped file that someone shortens ends the process.
    with safetensors.safe_open(path, "numpy", backend="pread") as file:
        for name in file.keys():  # noqa: SIM118
            if (code := file.get_slice(name).get_dtype()) == "BF16":
                numpy_bfloat16()  # The library asks NumPy for it by name.
            elif code not in _NUMPY_TYPES:
                raise TypeError(f"{name!r} has the type {code}; save it as float32")
            array = file.get_tensor(name)
            # Compiled code relies on a bool being 0 or 1.
            arrays[name] = array.view(np.uint8).astype(bool) if code == "BOOL" else array
        return arrays, (file.metadata() or {}).get(_METADATA_KEY)


def _as_tensors(arrays: dict[str, np.ndarray], device: Device) -> dict[str, Tensor]:
    return {
        name: from_numpy(np.asarray(array, elements.loaded_type(array.dtype.name))).to(device)
        for name, array in arrays.items()
    }
