"""Where a tensor lives. There is one place so far: the CPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

_TYPES = ("cpu", "cuda", "mps", "xpu", "meta")


@dataclass(frozen=True, init=False, repr=False)
class Device:
    type: str
    index: int | None

    def __init__(self, type: DeviceLike, index: int | None = None) -> None:
        name, _, number = (f"cuda:{type}" if isinstance(type, int) else str(type)).partition(":")
        if name not in _TYPES or (number and (index is not None or not number.isdigit())):
            raise RuntimeError(f"device: expected a name such as 'cpu' or 'cuda:0', got {type!r}")
        object.__setattr__(self, "type", name)
        object.__setattr__(self, "index", int(number) if number else index)

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        index = "" if self.index is None else f", index={self.index}"
        return f"device(type={self.type!r}{index})"


DeviceLike: TypeAlias = Device | str | int

CPU = Device("cpu")


def get_default_device() -> Device:
    return CPU


def set_default_device(device: DeviceLike | None) -> None:
    check_device("set_default_device", device)


def check_device(name: str, device: DeviceLike | None) -> None:
    if device is not None and Device(device).type != "cpu":
        raise RuntimeError(f"{name}: device '{Device(device)}' is not available; use 'cpu'")
