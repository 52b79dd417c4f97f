"""Checkpoints as bullet lays them out, so that either trainer can go on from the other's.

A folder `<name>-<superbatch>` holds `raw.bin`, `quantised.bin`, `log.txt` and `optimiser_state/`.
Ours adds `treadle.json`, with what else it takes to resume as if there had been no break.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import shutil
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import treadle
from treadle import Tensor, nn, optim
from treadle.chess.architecture import Architecture
from treadle.chess.data.files import refuse_existing
from treadle.chess.export import Layout, QuantisationError, raw_layout, write_quantised
from treadle.chess.formats.faults import DataError, PathLike
from treadle.chess.formats.positions import Array
from treadle.chess.networks import Network
from treadle.chess.weights import (
    as_array,
    fitted,
    load_weights,
    named_tensors,
    weights_of,
    write_weights,
)
from treadle.serialization import atomic_write

NOTES = "treadle.json"
VERSION = 2  # Of the notes. Those of version 1 do not say so, and lack what was added since.
# bullet's names for an optimizer's state. Any other state is saved under its own name.
_FILES = {"exp_avg": "momentum", "exp_avg_sq": "velocity", "slow_buffer": "slow"}
_KEYS = {file: key for key, file in _FILES.items()}


class ExportWarning(UserWarning):
    """A checkpoint has no `quantised.bin`, because a weight is out of range."""


class Checkpoint(NamedTuple):
    superbatch: int
    folder: Path


def find_checkpoints(directory: PathLike) -> list[Checkpoint]:
    """The superbatch and folder of each checkpoint in `directory`, the earliest first."""
    return sorted(
        Checkpoint(int(match[1]), folder)
        for folder in Path(directory).glob("*-*")
        if (match := re.fullmatch(r"[^.].*-([0-9]+)", folder.name))
        and any((folder / part).exists() for part in ("optimiser_state", "quantised.bin"))
    )


def save_checkpoint(
    folder: PathLike,
    network: nn.Module,
    optimizer: optim.Optimizer,
    layout: Layout,
    log: Sequence[str] = (),
    notes: dict[str, Any] | None = None,
) -> None:
    """Writes a checkpoint folder as bullet lays it out, with the export that `layout` describes.

    `log` holds the lines of `log.txt`, and `notes` go in `treadle.json`. The folder appears only
    once it is whole, and never replaces another.
    """
    folder, weights = Path(folder), weights_of(network)
    refuse_existing(folder)
    temporary = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(temporary, ignore_errors=True)  # A killed run may have left it.
    try:
        (temporary / "optimiser_state").mkdir(parents=True)
        write_weights(temporary / "optimiser_state/weights.bin", weights)
        _save_optimizer(temporary / "optimiser_state", network, optimizer)
        raw = [weights[entry.name].tobytes() for entry in raw_layout(layout)]
        _write(temporary / "raw.bin", b"".join(raw))
        _write(temporary / "log.txt", "".join(line + "\n" for line in log).encode())
        _write(temporary / NOTES, json.dumps({**(notes or {}), **_description(network)}).encode())
        try:
            write_quantised(temporary / "quantised.bin", weights, layout)
        except QuantisationError as error:
            warnings.warn(f"{folder} has no quantised.bin: {error}", ExportWarning, stacklevel=2)
        temporary.rename(folder)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _description(network: nn.Module) -> dict[str, Any]:
    if isinstance(network, Network) and type(network).forward is Network.forward:
        return {"version": VERSION, "architecture": dataclasses.asdict(network.architecture)}
    return {"version": VERSION, "module": type(network).__name__}


def _write(path: Path, data: bytes) -> None:
    with atomic_write(path) as file:
        file.write(data)


def _save_optimizer(folder: Path, network: nn.Module, optimizer: optim.Optimizer) -> None:
    files: defaultdict[str, dict[str, Array]] = defaultdict(dict)
    steps = []
    for name, tensor in named_tensors(network).items():
        for key, value in optimizer.state.get(tensor, {}).items():
            if key == "step":
                steps.append(f"{name},{int(value)}\n")
            elif value is not None:
                files[_FILES.get(key, key)][name] = as_array(value)
    for file, values in files.items():
        write_weights(folder / f"{file}.bin", values)
    _write(folder / "step.txt", "".join(steps).encode())


def load_checkpoint(folder: PathLike, network: nn.Module, optimizer: optim.Optimizer) -> None:
    """Loads the weights and the optimizer's moments. If a file is at fault, nothing changes."""
    saved, tensors = Path(folder, "optimiser_state"), named_tensors(network)
    states: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for path in sorted(saved.glob("*.bin")):
        if path.stem != "weights":
            for name, values in fitted(path, tensors).items():
                states[name][_KEYS.get(path.stem, path.stem)] = values
    for name, state in states.items():
        if ("exp_avg" in state) != ("exp_avg_sq" in state):
            raise DataError(f"{saved}: only one of momentum.bin and velocity.bin has {name!r}")
    for name, count in _read_steps(saved / "step.txt").items():
        device = tensors[name].device if name in tensors else None
        states[name]["step"] = treadle.tensor(count, dtype=treadle.float64, device=device)
    load_weights(network, folder)
    optimizer.state.clear()
    for group in optimizer.param_groups:
        trained = set(map(id, group["params"]))
        optimizer.state.update({t: states[name] for name, t in tensors.items() if id(t) in trained})


def _read_steps(path: Path) -> dict[str, int]:
    """Each tensor's count of steps, from `step.txt`. bullet's AdamW writes no such file."""
    steps = {}
    lines = path.read_text("utf-8-sig", "replace").splitlines() if path.exists() else []
    for number, line in enumerate(lines, 1):
        if match := re.fullmatch(r"(.+),([0-9]{1,15})", line.strip()):
            steps[match[1]] = int(match[2])
        elif line.strip():
            raise DataError(f"{path}: line {number}: expected 'name,step'")
    return steps


@contextlib.contextmanager
def reading_notes(folder: PathLike) -> Iterator[dict[str, Any]]:
    """What `save_checkpoint` was given, if anything. A failure to use it is blamed on the file."""
    path = Path(folder, NOTES)
    with _blaming(path):
        notes = {**json.loads(path.read_bytes())} if path.is_file() else {}
        is_newer = notes.get("version", 1) > VERSION
    if is_newer:
        raise DataError(f"{path}: version {notes['version']} needs a later release of treadle")
    with _blaming(path):
        yield notes


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise DataError(f"{path}: the file is damaged: {error}") from error


def noted_architecture(folder: PathLike, is_described: bool = False) -> Architecture | None:
    """The architecture that a checkpoint records, or None if it records none, as with bullet's.

    A custom module's tensors do not tell what it computes. So its checkpoint is refused, unless the
    user has described it as an `Architecture`.
    """
    with reading_notes(folder) as notes:
        if "architecture" in notes:
            items = dict(notes["architecture"]).items()
            fields: dict[str, Any] = {k: tuple(x) if isinstance(x, list) else x for k, x in items}
            return Architecture(**fields)
    if notes.keys() & {"module", "batches"} and not is_described:
        raise DataError(
            f"{folder}: it holds a custom module, which only its own code can evaluate. If that "
            "is a usual network, describe it with --hidden and the other options"
        )
    return None
