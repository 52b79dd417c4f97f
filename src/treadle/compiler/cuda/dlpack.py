"""Shares device memory with other libraries, by DLPack."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from treadle.compiler.cuda.driver import Gpu
from treadle.core.capsules import array_from, capsule_of, on_device
from treadle.core.devices import DLPACK_CPU, DLPACK_CUDA, DeviceArray

# As `__dlpack__` names streams.
_DEFAULT_STREAM, _NO_STREAM = 1, -1


def export(
    gpu: Gpu,
    array: DeviceArray,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
) -> Any:
    """A DLPack capsule of the array. The consumer's `stream` is made to wait for queued work."""
    device = DLPACK_CUDA, gpu.index
    if dl_device is not None and tuple(dl_device) != device:
        raise BufferError("__dlpack__: a tensor is shared only on its own device; move it first")
    if stream is not None and stream not in (_DEFAULT_STREAM, _NO_STREAM):
        gpu.hand_over(stream)

    def capsule(layout: np.ndarray) -> Any:
        keeper = SimpleNamespace(__array_interface__=layout.__array_interface__, array=array)
        return np.asarray(keeper).__dlpack__(max_version=max_version)

    return on_device(capsule_of(array.layout, capsule), device)


def adopt(producer: Any) -> DeviceArray:
    """An array on the device memory of another library's object, which it keeps alive."""

    def capsule(**_: Any) -> Any:
        try:
            made = producer.__dlpack__(stream=_DEFAULT_STREAM, max_version=(1, 0))
        except TypeError:  # It is from before DLPack had versions.
            made = producer.__dlpack__(stream=_DEFAULT_STREAM)
        return on_device(made, (DLPACK_CPU, 0))

    layout = array_from(capsule)
    return DeviceArray(layout, layout)
