"""The GPU, as programs ask about it. A process keeps to the first one that it names."""

import warnings
from typing import TYPE_CHECKING

from treadle.core import devices
from treadle.core.devices import CUDA, Device, DeviceLike, OutOfMemoryError
from treadle.core.random import manual_seed as _manual_seed
from treadle.cuda import amp

if TYPE_CHECKING:
    from treadle.compiler.cuda.driver import Card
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
    "is_bf16_supported",
    "manual_seed",
    "manual_seed_all",
    "set_device",
    "synchronize",
]


def device_count() -> int:
    """The number of GPUs that the driver finds, or zero unless `is_available()`."""
    return _found_by_driver() if is_available() else 0


def is_available() -> bool:
    """Whether tensors can move to `"cuda"`. If a GPU is there but cannot be used, it warns why."""
    if devices.backend is not None:
        return True
    if not _found_by_driver():
        return False
    try:
        _card("is_available", None).check_usable()
    except RuntimeError as error:
        warnings.warn(f"CUDA is not available: {error}", stacklevel=2)
        return False
    return True


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Always False, since scripts ask it to choose `autocast`, which is for the CPU only."""
    return False


def current_device() -> int:
    """The index of the GPU that plain `"cuda"` names."""
    return _card("current_device", None).index


def set_device(device: DeviceLike) -> None:
    """Chooses the process's GPU. It raises if another one is already in use."""
    _runtime("set_device", device)


def get_device_name(device: DeviceLike | None = None) -> str:
    """The GPU's product name, as the driver gives it."""
    return _card("get_device_name", device).name


def get_device_capability(device: DeviceLike | None = None) -> tuple[int, ...]:
    """The GPU's compute capability, as `(major, minor)`."""
    return _card("get_device_capability", device).capability


def manual_seed(seed: int) -> None:
    """Seeds the one generator that all devices share. Without a GPU it does nothing."""
    if is_available():
        _manual_seed(seed)


manual_seed_all = manual_seed


def synchronize(device: DeviceLike | None = None) -> None:
    """Waits for the GPU, and raises the error of any check that has failed there."""
    if devices.backend is not None:
        _runtime("synchronize", device).wait()


def empty_cache() -> None:
    """Gives the memory that no tensor uses back to the driver."""
    if devices.backend is not None:
        runtime = _runtime("empty_cache")
        with runtime.lock:
            runtime.drop_workspace()
        runtime.gpu.trim()


def _found_by_driver() -> int:
    """The number of GPUs, usable or not. Zero without a driver or the `cuda` extra."""
    try:
        from treadle.compiler.cuda import driver

        return driver.device_count()
    except (ImportError, RuntimeError):
        return 0


def _card(name: str, device: DeviceLike | None) -> "Card":
    """Asking about a GPU does not choose it."""
    named = Device("cuda" if device is None else device)
    if named.type != "cuda" or not _found_by_driver() or (named.index is None and devices.backend):
        return _runtime(name, device).gpu
    from treadle.compiler.cuda.driver import Card

    return Card(named.index)


def _runtime(name: str, device: DeviceLike | None = None) -> "Runtime":
    if devices.resolve(name, "cuda" if device is None else device) is not CUDA:
        raise ValueError(f"{name}: expected a cuda device, got {device}")
    from treadle.compiler.cuda.program import runtime

    return runtime()
