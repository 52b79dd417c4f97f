"""Saving and loading. Files are read as data, so loading one never runs code."""

from treadle.serialization.atomic import atomic_write
from treadle.serialization.classes import add_safe_globals, safe_globals
from treadle.serialization.files import load, save

__all__ = ["add_safe_globals", "atomic_write", "load", "safe_globals", "save"]
