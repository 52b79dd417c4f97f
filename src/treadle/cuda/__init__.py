"""What programs ask before they choose a device. The answers lead them to the CPU."""

from treadle.core.devices import DeviceLike


def is_available() -> bool:
    return False


def device_count() -> int:
    return 0


def manual_seed(seed: int) -> None:
    """As in PyTorch, this does nothing where there is no GPU."""


def empty_cache() -> None:
    """As in PyTorch, this does nothing where there is no GPU."""


def synchronize(device: DeviceLike | None = None) -> None:
    """Returns at once: work on the CPU is done when its call returns."""


manual_seed_all = manual_seed
