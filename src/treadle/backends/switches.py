"""PyTorch's trades of repeatability or precision for speed. treadle never makes them."""


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """A run repeats bit for bit at one thread count, whatever the mode."""


def set_float32_matmul_precision(precision: str) -> None:
    """Products keep all of float32's digits, which each of the three settings allows."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"set_float32_matmul_precision: unknown precision {precision!r}")
