"""The GPU, through NVIDIA's driver API. No other module calls the bindings.

Everything runs in order on the default stream, which PyTorch and CuPy also use unless told
otherwise. Only copies from the CPU have a stream of their own, so that they overlap with it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver as cuda

from treadle.compiler.cuda.image import WORD
from treadle.core.devices import OutOfMemoryError
from treadle.core.threads import local_rank

OLDEST_CAPABILITY = (7, 5)
STAGING_BUFFERS, STAGING_BYTES = 16, 2 << 20
STAGING_ALIGNMENT = 256  # That of device allocations, so that both ends of a copy have it.

# Not stream 0, which an environment variable can turn into a different one for each thread.
_STREAM = cuda.CUstream(cuda.CU_STREAM_LEGACY)
_NAME_BYTES = 256
_SUCCESS = cuda.CUresult.CUDA_SUCCESS


def _checked(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """Calls a function of the bindings, and returns its result or raises for its status."""
    status, *results = function(*arguments)
    if status == _SUCCESS:
        return results[0] if results else None
    message = f"the driver's {function.__name__} failed with {status.name}"
    if status == cuda.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        message += "; a process that is forked after CUDA has started cannot use it, so spawn it"
    is_full = status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    raise (OutOfMemoryError if is_full else RuntimeError)(message)


def device_count() -> int:
    """The number of GPUs. It raises `RuntimeError` if there is no driver, or no GPU."""
    _checked(cuda.cuInit, 0)
    return _checked(cuda.cuDeviceGetCount)


class Card:
    """A GPU's properties, which can be read without making a context on it."""

    def __init__(self, index: int | None) -> None:
        count = device_count()
        self.index = local_rank() % max(count, 1) if index is None else index
        if self.index >= count:
            raise RuntimeError(f"there is no GPU {self.index}, since the driver finds {count}")
        self._device = _checked(cuda.cuDeviceGet, self.index)
        self.name = (
            _checked(cuda.cuDeviceGetName, _NAME_BYTES, self._device).split(b"\0")[0].decode()
        )
        self.processors = self._attribute("MULTIPROCESSOR_COUNT")
        self.capability = tuple(
            self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR")
        )

    def check_usable(self) -> None:
        """Raises `RuntimeError`, with the reason, if this back end cannot run on the GPU."""
        if self.capability < OLDEST_CAPABILITY:
            oldest = ".".join(map(str, OLDEST_CAPABILITY))
            raise RuntimeError(f"the {self.name} is older than compute capability {oldest}")
        if not self._attribute("MEMORY_POOLS_SUPPORTED"):
            raise RuntimeError(f"the driver does not support memory pools on the {self.name}")
        if self._attribute("COMPUTE_MODE") == cuda.CUcomputemode.CU_COMPUTEMODE_PROHIBITED:
            raise RuntimeError(f"the compute mode of the {self.name} prohibits its use")

    def _attribute(self, name: str) -> int:
        attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _checked(cuda.cuDeviceGetAttribute, attribute, self._device)


class Allocation:
    """Device memory. When this dies it goes back to the pool, after the work already queued."""

    __slots__ = ("address", "gpu")

    def __init__(self, gpu: Gpu, address: int) -> None:
        self.gpu, self.address = gpu, address

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then the bindings may be gone.
            self.gpu.release(cuda.cuMemFreeAsync, self.address, _STREAM)


class _Staging(NamedTuple):
    address: int  # Of pinned memory.
    event: Any  # Complete once the GPU has read all that the buffer held when it was last full.


class Gpu(Card):
    """A GPU in use: its context, its memory pool, and the pinned ring that copies go through."""

    def __init__(self, index: int | None) -> None:
        super().__init__(index)
        self.check_usable()
        self._context = _checked(cuda.cuDevicePrimaryCtxRetain, self._device)
        # By default the pool gives its spare memory back at every synchronisation.
        self._pool = self.call(cuda.cuDeviceGetDefaultMemPool, self._device)
        threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self.call(cuda.cuMemPoolSetAttribute, self._pool, threshold, cuda.cuuint64_t(2**64 - 1))
        non_blocking = cuda.CUstream_flags.CU_STREAM_NON_BLOCKING
        self._copying = self.call(cuda.cuStreamCreate, non_blocking)
        self._uploaded = self._event()
        self._staging = deque([self._new_staging()])  # A ring, whose last buffer is being filled.
        self._staged_bytes = 0
        self._staging_lock = threading.Lock()

    def call(self, function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
        """Calls a function of the bindings in this GPU's context."""
        # The thread may be new, or another library may have switched it to another GPU.
        cuda.cuCtxSetCurrent(self._context)  # If this fails, so does what follows.
        return _checked(function, *arguments)

    def release(self, function: Callable[..., tuple[Any, ...]], *arguments: Any) -> None:
        """Like `call`, for freeing something. It never raises."""
        # A forked process has no driver, and nothing to give back to it.
        with contextlib.suppress(RuntimeError):
            self.call(function, *arguments)

    # Memory.

    def allocate(self, nbytes: int, stream: Any = _STREAM) -> Allocation:
        """Device memory from the pool. If there is none, it collects garbage and tries again."""
        # Atomics on a byte work on the whole word around it.
        request = cuda.cuMemAllocAsync, (nbytes // WORD + 1) * WORD, stream
        try:
            return Allocation(self, int(self.call(*request)))
        except OutOfMemoryError:
            gc.collect()
            self.trim()
        try:
            return Allocation(self, int(self.call(*request)))
        except OutOfMemoryError:
            raise OutOfMemoryError(
                f"CUDA out of memory: the {self.name} has no room for {nbytes:,} bytes more"
            ) from None

    def pinned(self, nbytes: int) -> int:
        """Host memory that the GPU can copy to and from by itself. It is never given back."""
        return self.call(cuda.cuMemHostAlloc, nbytes, 0)

    def trim(self) -> None:
        """Gives the pool's unused memory back to the driver."""
        self.synchronize()
        self.call(cuda.cuMemPoolTrimTo, self._pool, 0)

    def upload(self, source: int, nbytes: int) -> Allocation:
        """A copy of host memory, made through pinned buffers while earlier work still runs."""
        with self._staging_lock:
            allocation = self.allocate(nbytes, self._copying)
            for start, pinned, size in self._stage(source, nbytes):
                target = allocation.address + start
                self.call(cuda.cuMemcpyHtoDAsync, target, pinned, size, self._copying)
                self._order(self._uploaded, self._copying, _STREAM)
        return allocation

    def send(self, target: int, source: int, nbytes: int) -> None:
        """Queues a copy of host memory behind earlier work. The source may be reused at once."""
        with self._staging_lock:
            for start, pinned, size in self._stage(source, nbytes):
                self.call(cuda.cuMemcpyHtoDAsync, target + start, pinned, size, _STREAM)

    def _stage(self, source: int, nbytes: int) -> Iterator[tuple[int, int, int]]:
        """Copies host memory into the pinned ring, and yields each part's offset, address and size.

        The driver may read the source of an asynchronous copy at any time until the copy is done,
        even if it is pageable. So the caller must have queued a part's copy on the default stream,
        or made that stream wait for it, before it asks for the next part.
        """
        for start in range(0, max(nbytes, 1), STAGING_BYTES):
            size = min(STAGING_BYTES, nbytes - start)
            if self._staged_bytes + size > STAGING_BYTES:
                self._advance_staging()
            pinned = self._staging[-1].address + self._staged_bytes
            self._staged_bytes += size + -size % STAGING_ALIGNMENT
            ctypes.memmove(pinned, source + start, size)
            yield start, pinned, size

    def _advance_staging(self) -> None:
        """Moves on to an empty buffer. Waiting for one also keeps Python from racing ahead."""
        self.call(cuda.cuEventRecord, self._staging[-1].event, _STREAM)
        if len(self._staging) < STAGING_BUFFERS:
            self._staging.append(self._new_staging())
        else:
            self.call(cuda.cuEventSynchronize, self._staging[0].event)
            self._staging.rotate(-1)
        self._staged_bytes = 0

    def _new_staging(self) -> _Staging:
        return _Staging(self.pinned(STAGING_BYTES), self._event())

    def fetch(self, target: int, source: int, nbytes: int) -> None:
        """Queues a copy to the host, which is complete only after `synchronize`."""
        self.call(cuda.cuMemcpyDtoHAsync, target, source, nbytes, _STREAM)

    # Order.

    def synchronize(self) -> None:
        """Waits for all queued work."""
        self.call(cuda.cuStreamSynchronize, _STREAM)

    def hand_over(self, stream: int) -> None:
        """Makes another library's stream wait for the work queued so far."""
        event = self._event()
        self._order(event, _STREAM, cuda.CUstream(stream))
        self.call(cuda.cuEventDestroy, event)

    def _event(self) -> Any:
        return self.call(cuda.cuEventCreate, cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)

    def _order(self, event: Any, first: Any, second: Any) -> None:
        """Makes the stream `second` wait for what is queued on `first`."""
        self.call(cuda.cuEventRecord, event, first)
        self.call(cuda.cuStreamWaitEvent, second, event, 0)


class Module:
    """Loaded PTX, whose kernels all take `argument` and run in blocks of `threads`."""

    def __init__(self, gpu: Gpu, ptx: str, argument: int, threads: int) -> None:
        self._call, self._threads = gpu.call, threads
        self._module = gpu.call(cuda.cuModuleLoadData, ptx.encode() + b"\0")
        self._argument = ctypes.c_uint64(argument)
        self._arguments = (ctypes.c_void_p * 1)(ctypes.addressof(self._argument))
        self._graphs: list[Any] = []
        weakref.finalize(self, _unload, gpu, self._module, self._graphs).atexit = False

    def launcher(self, kernels: Sequence[tuple[str, int]]) -> Callable[[], None]:
        """A function that queues these kernels, each with its number of blocks, in one call."""
        call, arguments = self._call, ctypes.addressof(self._arguments)
        launches = [
            (call(cuda.cuModuleGetFunction, self._module, name.encode()), blocks)
            for name, blocks in kernels
        ]
        if len(launches) == 1:
            ((function, blocks),) = launches
            shape = blocks, 1, 1, self._threads, 1, 1
            return functools.partial(
                call, cuda.cuLaunchKernel, function, *shape, 0, _STREAM, arguments, 0
            )
        graph = call(cuda.cuGraphCreate, 0)
        previous: list[Any] = []
        try:
            for function, blocks in launches:
                node = cuda.CUDA_KERNEL_NODE_PARAMS()
                node.func, node.kernelParams = function, arguments
                node.gridDimX, node.gridDimY, node.gridDimZ = blocks, 1, 1
                node.blockDimX, node.blockDimY, node.blockDimZ = self._threads, 1, 1
                previous = [call(cuda.cuGraphAddKernelNode, graph, previous, len(previous), node)]
            self._graphs.append(call(cuda.cuGraphInstantiate, graph, 0))
        finally:
            call(cuda.cuGraphDestroy, graph)
        return functools.partial(call, cuda.cuGraphLaunch, self._graphs[-1], _STREAM)


def _unload(gpu: Gpu, module: Any, graphs: list[Any]) -> None:
    gpu.release(cuda.cuStreamSynchronize, _STREAM)  # Its kernels may still be queued.
    for graph in graphs:
        gpu.release(cuda.cuGraphExecDestroy, graph)
    gpu.release(cuda.cuModuleUnload, module)
