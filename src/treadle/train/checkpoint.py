"""A run's folder: one checkpoint, replaced atomically, and the log.

A run may have many thousands of short epochs, so each part of its history is encoded only once.
"""

from __future__ import annotations

import array
import csv
import io
import json
import os
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from treadle.serialization import atomic_write, load, save
from treadle.serialization.atomic import TEMPORARY_SUFFIX
from treadle.train.history import History

CHECKPOINT, LOG = "checkpoint.safetensors", "log.csv"
VERSION = 3

# The checksum is the CRC-32 of the whole file, with zeros in the place of its own digits.
_BLANK = "checkpoint crc32 00000000"
_CHECKSUM = re.compile(rb"checkpoint crc32 ([0-9a-f]{8})")


class Folder:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)
        self.checkpoint, self.log = self.directory / CHECKPOINT, self.directory / LOG

    def open(self, resume: bool) -> dict[str, Any] | None:
        """The state to go on from, if there is one."""
        self._losses, self._records, self._epochs = array.array("d"), bytearray(), 0
        self._columns: list[str] = []
        self.directory.mkdir(parents=True, exist_ok=True)
        if not os.access(self.directory, os.W_OK):  # Better found now than after an epoch.
            raise PermissionError(f"fit: cannot write to {self.directory}")
        if self.checkpoint.exists() and not resume:
            raise FileExistsError(
                f"fit: {self.checkpoint} is from an earlier run; "
                "pass resume=True to go on with it, or choose another directory"
            )
        for name in (CHECKPOINT, LOG):  # What a kill in the middle of a write leaves.
            for temporary in self.directory.glob(f".{name}.*{TEMPORARY_SUFFIX}"):
                temporary.unlink()
        if not self.checkpoint.exists():
            return None
        state = load(self.checkpoint, map_location="cpu")
        version = state.get("checkpoint_version") if isinstance(state, dict) else None
        if not isinstance(version, int):
            raise RuntimeError(f"fit: {self.checkpoint} is not a trainer's checkpoint")
        if not 2 <= version <= VERSION:
            raise RuntimeError(
                f"fit: {self.checkpoint} has version {version}, "
                f"and this treadle reads 2 to {VERSION}"
            )
        try:
            if version == 2 and "checksum" not in state:
                return _from_version_2(state)
            if not _is_intact(self.checkpoint.read_bytes()):
                raise ValueError("its contents do not match its checksum")
        except (KeyError, TypeError, ValueError) as error:
            raise RuntimeError(f"fit: {self.checkpoint} is damaged: {error}") from error
        return state

    def save(self, state: dict[str, Any], history: History) -> None:
        records = history.epochs[self._epochs :]
        self._write_log(history, records)
        self._epochs = len(history.epochs)
        self._losses.extend(history.losses[len(self._losses) :])
        for record in records:
            self._records += json.dumps(record).encode() + b"\n"
        encoded = {"losses": np.array(self._losses), "epochs": np.array(self._records)}
        header = {"checksum": _BLANK, "checkpoint_version": VERSION}
        save(header | state | encoded, buffer := io.BytesIO())
        contents = buffer.getbuffer()
        digits = _CHECKSUM.search(contents)
        assert digits is not None
        contents[slice(*digits.span(1))] = b"%08x" % zlib.crc32(contents)
        with atomic_write(self.checkpoint) as file:
            file.write(contents)

    def _write_log(self, history: History, records: list[dict[str, Any]]) -> None:
        """It is written anew in a run's first save, which drops rows that a kill has undone."""
        is_continued = self._epochs and all(x.keys() <= set(self._columns) for x in records)
        if is_continued and self.log.exists():
            with self.log.open("ab") as log:
                log.write(self._as_csv(records))
            return
        self._columns = history.columns
        with atomic_write(self.log) as file:
            file.write(self._as_csv([dict(zip(self._columns, self._columns)), *history.epochs]))

    def _as_csv(self, records: list[dict[str, Any]]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(records)
        return text.getvalue().encode()


def _is_intact(contents: bytes) -> bool:
    if not (digits := _CHECKSUM.search(contents)):
        return False
    view = memoryview(contents)
    start = zlib.crc32(_BLANK.encode(), zlib.crc32(view[: digits.start()]))
    return zlib.crc32(view[digits.end() :], start) == int(digits[1], 16)


def _from_version_2(state: dict[str, Any]) -> dict[str, Any]:
    """That had one optimizer, and no checksum, fingerprint, variables or log of passes."""
    optimizer = {key: state[key] for key in ("optimizer", "optimizer_class", "scheduler", "given")}
    for feed in state["feeds"].values():
        position = feed["loader"]
        for states in position["now"], position["start"] or position["now"]:
            list(map(json.loads, states["generators"]))  # With no checksum, this finds some damage.
        current = position["start"] and {"number": feed["passes"] - 1, "variables": []}
        log: dict[str, Any] = {"first": None, "changing": [], "variables": [], "used_digest": None}
        feed["log"] = log | {"current": current}
    return state | {
        "optimizers": [optimizer | {"groups": []}],
        "variables": [],
        "epoch_start": None,
        "is_stopped": False,
        "fingerprint": {"data": None, "loss": None},
    }


def history_in(state: dict[str, Any]) -> History:
    lines = state["epochs"].tobytes().splitlines()
    return History(state["losses"].tolist(), list(map(json.loads, lines)))
