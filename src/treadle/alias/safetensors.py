"""`safetensors.torch` under the alias. The library's own module needs PyTorch's storages."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping

import safetensors.numpy

from treadle import Tensor
from treadle.core.devices import DeviceLike
from treadle.nn import Module
from treadle.serialization import files

Path = str | os.PathLike[str]


def save(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The contents of a safetensors file that holds these tensors."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise ValueError(f"save: {name!r} is a {type(tensor).__name__}, not a dense tensor")
    arrays = {name: tensor.contiguous().numpy(force=True) for name, tensor in tensors.items()}
    return safetensors.numpy.save(arrays, metadata)


def save_file(
    tensors: Mapping[str, Tensor], filename: Path, metadata: dict[str, str] | None = None
) -> None:
    """Writes the tensors to a path, which holds its old contents or the new whatever happens."""
    files.write(save(tensors, metadata), filename)


def save_model(
    model: Module,
    filename: Path,
    metadata: dict[str, str] | None = None,
    force_contiguous: bool = True,
) -> None:
    """Writes the model's state. Tied weights are written once, under their first name."""
    state = {names[0]: tensor for tensor, names in _names_by_tensor(model)}
    save_file(state, filename, metadata)


def load(data: bytes) -> dict[str, Tensor]:
    """The tensors in the contents of a safetensors file."""
    return files.load_flat(io.BytesIO(data))


def load_file(
    filename: Path, device: DeviceLike = "cpu", *, backend: str = "mmap"
) -> dict[str, Tensor]:
    """The tensors in a safetensors file, by name. `backend` changes no result."""
    return files.load_flat(filename, device)


def load_model(
    model: Module, filename: Path, strict: bool = True, device: DeviceLike = "cpu"
) -> tuple[list[str], list[str]]:
    """Loads a file into the model, and gives the missing and the unexpected keys.

    Tied weights need to be in the file under only one of their names.
    """
    state = load_file(filename, device)
    for _, names in _names_by_tensor(model):
        if present := [name for name in names if name in state]:
            state.update(dict.fromkeys(names, state[present[0]]))
    return model.load_state_dict(state, strict)


def _names_by_tensor(model: Module) -> list[tuple[Tensor, list[str]]]:
    found: dict[int, tuple[Tensor, list[str]]] = {}
    for name, tensor in sorted(model.state_dict(keep_vars=True).items()):
        found.setdefault(id(tensor), (tensor, []))[1].append(name)
    return list(found.values())
