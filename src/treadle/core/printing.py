"""Tensors as text, laid out as PyTorch does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.core import dtypes
from treadle.core.execution import context
from treadle.core.kinds import widened

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


@dataclass
class _Options:
    precision: int = 4
    threshold: float = 1000
    edgeitems: int = 3
    linewidth: int = 80
    sci_mode: bool | None = None


_options = _Options()
_PROFILES = {
    "default": _Options(),
    "short": _Options(precision=2, edgeitems=2),
    "full": _Options(threshold=float("inf")),
}


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Sets how tensors are printed.

    `precision` is the number of decimals, and `linewidth` that of characters in a line. A tensor of
    more than `threshold` elements shows only `edgeitems` at each end of an axis. `sci_mode` forces
    scientific notation on or off. `profile` is `"default"`, `"short"` or `"full"`, and sets them
    all.
    """
    if profile is not None:
        if profile not in _PROFILES:
            raise ValueError(
                f"set_printoptions: profile is one of {list(_PROFILES)}, not {profile!r}"
            )
        vars(_options).update(vars(_PROFILES[profile]))
    given = zip(vars(_options), (precision, threshold, edgeitems, linewidth))
    vars(_options).update({name: value for name, value in given if value is not None})
    _options.sci_mode = sci_mode


def represent(tensor: Tensor) -> str:
    values = widened(context.executor.read(tensor, "printing"))
    parts = [_body(values) if values.size else "[]"]
    if tensor.is_cuda:
        parts.append(f"device='{tensor.device}'")
    if not values.size and values.ndim != 1:
        parts.append(f"size={values.shape}")
    implied = (dtypes.int64, dtypes.bool_) if values.size else ()
    if tensor.dtype not in (dtypes.get_default_dtype(), *implied):
        parts.append(f"dtype={tensor.dtype}")
    if tensor.grad_fn is not None:
        parts.append(f"grad_fn={tensor.grad_fn}")
    elif tensor.requires_grad:
        parts.append("requires_grad=True")
    return f"tensor({', '.join(parts)})"


def _body(values: np.ndarray) -> str:
    shown = values
    is_cut = values.size > _options.threshold
    for axis, size in enumerate(values.shape):
        if is_cut and size > 2 * _options.edgeitems:
            shown = shown.take(range(-_options.edgeitems, _options.edgeitems), axis)
    spell = _notation(shown)
    width = max((len(spell(x)) for x in shown[np.isfinite(shown) & (shown != 0)]), default=1)
    if values.dtype.kind == "b" and not shown.all():
        width = len("False")
    text = np.array2string(
        values,
        max_line_width=_options.linewidth + 1,
        separator=", ",
        prefix="tensor(",
        formatter={"all": lambda x: spell(x).rjust(width)},
        threshold=0 if is_cut else values.size,
        edgeitems=_options.edgeitems,
    )
    return text.replace(", ...,", ",  ...,")


def _notation(values: np.ndarray) -> Callable[[Any], str]:
    """One way to spell all of `values`: whole, fixed-point or scientific."""
    if values.dtype.kind != "f":
        return str
    sizes = np.abs(values[np.isfinite(values) & (values != 0)]).astype(np.float64)
    is_scientific = _options.sci_mode
    if is_scientific is None and sizes.size:
        is_scientific = sizes.max() > min(1e8, 1000 * float(sizes.min())) or sizes.min() < 1e-4
    if is_scientific:
        return lambda x: f"{x:.{_options.precision}e}"
    if (sizes == np.floor(sizes)).all():
        return lambda x: f"{x:.0f}." if np.isfinite(x) else str(x)
    return lambda x: f"{x:.{_options.precision}f}"
