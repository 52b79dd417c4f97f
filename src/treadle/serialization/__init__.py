"""Saving and loading. Files are safetensors, so loading one never runs code."""

from treadle.serialization.atomic import atomic_write
from treadle.serialization.files import load, save

__all__ = ["atomic_write", "load", "save"]
