"""A run's folder: one checkpoint, replaced atomically, and the log."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from treadle.serialization import load, save
from treadle.serialization.atomic import DRAFT_SUFFIX

CHECKPOINT, LOG = "checkpoint.safetensors", "log.csv"
VERSION = 1


class Folder:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)
        self.checkpoint, self.log = self.directory / CHECKPOINT, self.directory / LOG

    def open(self, resume: bool) -> dict[str, Any] | None:
        """The state to go on from, if there is one."""
        self.directory.mkdir(parents=True, exist_ok=True)
        if not os.access(self.directory, os.W_OK):  # Better found now than after an epoch.
            raise PermissionError(f"fit: cannot write to {self.directory}")
        if self.checkpoint.exists() and not resume:
            raise FileExistsError(
                f"fit: {self.checkpoint} is from an earlier run; "
                "pass resume=True to go on with it, or choose another directory"
            )
        for name in (CHECKPOINT, LOG):  # What a kill in the middle of a write leaves.
            for draft in self.directory.glob(f".{name}.*{DRAFT_SUFFIX}"):
                draft.unlink()
        if not self.checkpoint.exists():
            return None
        state = load(self.checkpoint, map_location="cpu")
        version = state.get("checkpoint_version") if isinstance(state, dict) else None
        if not isinstance(version, int):
            raise RuntimeError(f"fit: {self.checkpoint} is not a trainer's checkpoint")
        if version != VERSION:
            raise RuntimeError(
                f"fit: {self.checkpoint} has version {version}, and this treadle reads {VERSION}"
            )
        return state

    def save(self, state: dict[str, Any]) -> None:
        save({"checkpoint_version": VERSION, **state}, self.checkpoint)
