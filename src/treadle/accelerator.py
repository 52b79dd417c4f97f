"""The device-neutral way to ask for a GPU."""

from treadle.core.devices import Device
from treadle.cuda import device_count, is_available, synchronize

__all__ = ["current_accelerator", "device_count", "is_available", "synchronize"]


def current_accelerator(check_available: bool = False) -> Device | None:
    """The device `"cuda"` if a GPU can be used, and otherwise None."""
    return Device("cuda") if is_available() else None
