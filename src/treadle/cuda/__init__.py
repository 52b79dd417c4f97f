"""The GPU, as programs ask about it. Each process uses one: ranks on a host take one each."""

from typing import TYPE_CHECKING

from treadle.core import devices
from treadle.core.devices import CUDA, DeviceLike, OutOfMemoryError
from treadle.core.random import manual_seed as _manual_seed
from treadle.cuda import amp

if TYPE_CHECKING:
    from treadle.compiler.cuda.program import Runtime

__all__ = [
    "OutOfMemoryError",
    "amp",
    "current_device",
    "device_count",
    "empty_cache",
    "get_device_capability",
    "get_device_name",
    "is_available",
    "manual_seed",
    "manual_seed_all",
    "set_device",
    "synchronize",
]


def device_count() -> int:
    """One if there is a GPU and the `cuda` extra is installed, and otherwise zero."""
    try:
        from treadle.compiler.cuda import driver

        return min(driver.device_count(), 1)
    except (ImportError, RuntimeError):
        return 0


def is_available() -> bool:
    return device_count() > 0


def current_device() -> int:
    _runtime("current_device")
    return 0


def set_device(device: DeviceLike) -> None:
    _runtime("set_device", device)


def get_device_name(device: DeviceLike | None = None) -> str:
    return _runtime("get_device_name", device).gpu.name


def get_device_capability(device: DeviceLike | None = None) -> tuple[int, ...]:
    return _runtime("get_device_capability", device).gpu.capability


def manual_seed(seed: int) -> None:
    """Seeds the one generator that all devices share. Without a GPU it does nothing."""
    if is_available():
        _manual_seed(seed)


manual_seed_all = manual_seed


def synchronize(device: DeviceLike | None = None) -> None:
    """Waits for the GPU, and raises the error of any check that has failed there."""
    if devices.backend is not None:
        runtime = _runtime("synchronize", device)
        runtime.gpu.synchronize()
        runtime.raise_failure()


def empty_cache() -> None:
    """Gives the memory that no tensor uses back to the driver."""
    if devices.backend is not None:
        runtime = _runtime("empty_cache")
        with runtime.lock:
            runtime.drop_workspace()
        runtime.gpu.trim()


def _runtime(name: str, device: DeviceLike | None = None) -> "Runtime":
    if devices.resolve(name, CUDA if device is None else device) is not CUDA:
        raise ValueError(f"{name}: expected a cuda device, got {device}")
    from treadle.compiler.cuda.program import runtime

    return runtime()
