"""`torch.__version__` under the alias: the release of PyTorch that treadle follows."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable

_RELEASE_PARTS = 3


def _release(version: object) -> tuple[int, ...] | None:
    """The major, minor and patch numbers of a string, a tuple or a `packaging` version."""
    text = ".".join(map(str, version)) if isinstance(version, tuple) else str(version)
    if (found := re.match(r"\d+(\.\d+)*", text)) is None:
        return None
    numbers = [int(part) for part in found[0].split(".")]
    return (*numbers, *[0] * (_RELEASE_PARTS - len(numbers)))


def _comparison(compare: Callable[..., bool]) -> Callable[[str, object], bool]:
    def method(self: str, other: object) -> bool:
        if (release := _release(other)) is None:
            return compare(str(self), other)
        return compare(_release(self), release)

    return method


class TorchVersion(str):
    """A string that compares as a version, as PyTorch's does: 2.13 is later than 2.2."""

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __hash__ = str.__hash__


TORCH_VERSION = TorchVersion("2.13.0+treadle")
