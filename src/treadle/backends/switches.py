"""PyTorch's trades of repeatability or precision for speed."""

from treadle.core import devices


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Makes GPU operations whose results can vary between runs raise, or with `warn_only` warn.

    Those are the sums of floats that use atomic additions. Results on the CPU always repeat, at one
    thread count.
    """
    devices.if_unrepeatable = ("warn" if warn_only else "raise") if mode else "allow"


def set_float32_matmul_precision(precision: str) -> None:
    """Accepts `"highest"`, `"high"` or `"medium"`, and changes nothing.

    Products always keep all of float32's digits, which each of the three allows.
    """
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"set_float32_matmul_precision: unknown precision {precision!r}")
