"""A stand-in for NVIDIA's driver library, underneath the real bindings.

Its functions have the C signatures of cuda.h, and check what the documentation requires. Work is
queued and runs only when something waits for it, so a read that does not wait finds nothing. The
CPU cannot touch device memory in between: that faults, as it would with a GPU.
"""

import collections
import ctypes
import functools
import itertools
import math
import mmap
import struct
import subprocess
import threading
import traceback
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from tests.cuda.simulator import Kernels
from treadle.compiler.cuda import linker
from treadle.compiler.cuda.hardware import THREADS

# The bindings look up this one symbol, and ask it for the others.
LIBRARY = """
int (*answer)(const char *, void **);
int cuGetProcAddress_v2(const char *name, void **function) { return answer(name, function); }
"""
MEMORY_BYTES = 1 << 32
OUT_OF_MEMORY, NO_DEVICE, NOT_SUPPORTED, UNKNOWN = 2, 100, 801, 999
DEFAULT_STREAM = 1
GPUS, PROCESSORS = 2, 4
PROCESSOR_COUNT, COMPUTE_MODE, MAJOR, MINOR, HAS_POOLS = 16, 20, 75, 76, 115
ATTRIBUTES = {PROCESSOR_COUNT: PROCESSORS, COMPUTE_MODE: 0, MAJOR: 9, MINOR: 0, HAS_POOLS: 1}
POISON, FENCE_BYTES = 0xFF, 256
BEFORE_CONTEXT = ("cuInit", "cuDevice", "cuCtxSetCurrent")

_libc = ctypes.CDLL(None)
_SIGNATURES = {}


def takes(*types):
    def register(method):
        _SIGNATURES[method.__name__] = ctypes.CFUNCTYPE(c_int, *types)
        return method

    return register


def put(address, value, type_=c_uint64):
    type_.from_address(address).value = value


class Driver:
    def __init__(self, folder):
        self.is_present, self.is_sanitizing = True, False
        self.attributes = [dict(ATTRIBUTES) for _ in range(GPUS)]
        self.used = None  # Which GPU.
        self.calls = []
        self.faults = []
        self.sources = {}  # The IR behind each PTX.
        self.blocks = {}  # The size of each live allocation.
        self._objects, self._handles = {}, itertools.count(16)
        self._queue, self._pinned, self._spare = collections.deque(), {}, {}
        self._finished = 0  # How many items of the queue have run.
        self._copies = []  # Those of the second stream, which run only once they are waited for.
        self.thread, self._lock = threading.local(), threading.RLock()
        self._memory = mmap.mmap(-1, MEMORY_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._start = self._end = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._protect(0)
        self._load(folder)
        ptx_of = linker.ptx_of

        def remembering(source):
            self.sources[ptx := ptx_of(source)] = source
            return ptx

        linker.ptx_of = remembering

    def _load(self, folder):
        path = folder / "libcuda.so.1"
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-"]
        subprocess.run(command, input=LIBRARY, text=True, check=True)
        self._functions = {name: type_(self._entry(name)) for name, type_ in _SIGNATURES.items()}

        @ctypes.CFUNCTYPE(c_int, c_char_p, c_void_p)
        def answer(name, function):
            put(function, ctypes.cast(self._functions.get(name.decode()), c_void_p).value or 0)
            return 0

        self._answer = answer
        slot = c_void_p.in_dll(ctypes.CDLL(path, ctypes.RTLD_GLOBAL), "answer")
        slot.value = ctypes.cast(answer, c_void_p).value

    def _entry(self, name):
        def entry(*arguments):
            try:
                with self._lock:
                    self.calls.append(name)
                    assert name.startswith(BEFORE_CONTEXT) or self.thread.context
                    return getattr(self, name)(*arguments) or 0
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                self.faults.append(f"{name}: {error!r} at {place.line}")
                return UNKNOWN

        return entry

    def _new(self, address, thing=None):
        self._objects[handle := next(self._handles)] = thing
        put(address, handle)

    def _protect(self, access):
        assert _libc.mprotect(c_void_p(self._start), c_size_t(MEMORY_BYTES), access) == 0

    def _check_range(self, address, size):
        assert any(start <= address <= start + n - size for start, n in list(self.blocks.items()))

    def drain(self, until=math.inf):
        self._protect(mmap.PROT_READ | mmap.PROT_WRITE)
        try:
            while self._queue and self._finished < until:
                self._finished += 1
                self._queue.popleft()()
        finally:
            self._protect(0)

    # The device.

    @takes(c_uint)
    def cuInit(self, flags):
        return 0 if self.is_present else NO_DEVICE

    @takes(c_void_p)
    def cuDeviceGetCount(self, count):
        put(count, GPUS, c_int)

    @takes(c_void_p, c_int)
    def cuDeviceGet(self, device, ordinal):
        assert ordinal < GPUS
        put(device, ordinal, c_int)

    @takes(c_void_p, c_int, c_int)
    def cuDeviceGetName(self, name, length, device):
        ctypes.memmove(name, b"stand-in %d\0" % device, 11)

    @takes(c_void_p, c_int, c_int)
    def cuDeviceGetAttribute(self, value, attribute, device):
        put(value, self.attributes[device][attribute], c_int)

    @takes(c_void_p, c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        self._new(context, "context")
        self.used = device

    @takes(c_void_p)
    def cuCtxSetCurrent(self, context):
        self.thread.context = self._objects[context] == "context"

    # Memory.

    @takes(c_void_p, c_int)
    def cuDeviceGetDefaultMemPool(self, pool, device):
        if not self.attributes[device][HAS_POOLS]:
            return NOT_SUPPORTED
        self._new(pool, "pool")

    @takes(c_void_p, c_int, c_void_p)
    def cuMemPoolSetAttribute(self, pool, attribute, value):
        assert self._objects[pool] == "pool" and attribute == 4
        assert c_uint64.from_address(value).value == 2**64 - 1

    @takes(c_void_p, c_size_t)
    def cuMemPoolTrimTo(self, pool, kept):
        assert self._objects[pool] == "pool"

    @takes(c_void_p, c_size_t, c_void_p)
    def cuMemAllocAsync(self, address, size, stream):
        assert size
        if size > MEMORY_BYTES:
            return OUT_OF_MEMORY
        if self._spare.get(size):
            start = self._spare[size].pop()
        else:
            start, self._end = self._end, self._end + (size // FENCE_BYTES + 2) * FENCE_BYTES
        self.blocks[start] = size
        self._queue.append(lambda: ctypes.memset(start, POISON, size + FENCE_BYTES))
        put(address, start)

    @takes(c_uint64, c_void_p)
    def cuMemFreeAsync(self, start, stream):
        assert stream == DEFAULT_STREAM
        size = self.blocks.pop(start)

        def free():
            fence = ctypes.string_at(start + size, FENCE_BYTES)
            assert set(fence) == {POISON}, "a kernel wrote past the end of an allocation"
            ctypes.memset(start, POISON, size)

        self._queue.append(free)
        self._spare.setdefault(size, []).append(start)

    @takes(c_void_p, c_size_t, c_uint)
    def cuMemHostAlloc(self, address, size, flags):
        memory = ctypes.create_string_buffer(size)
        self._pinned[ctypes.addressof(memory)] = memory
        put(address, ctypes.addressof(memory))

    @takes(c_uint64, c_void_p, c_size_t, c_void_p)
    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        """The source is read only when the copy runs: not even a pageable one need be staged."""
        self._check_range(target, size)
        queue = self._queue if stream == DEFAULT_STREAM else self._copies
        queue.append(lambda: ctypes.memmove(target, source, size))

    @takes(c_void_p, c_uint64, c_size_t, c_void_p)
    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        assert stream == DEFAULT_STREAM
        self._check_range(source, size)
        self._queue.append(lambda: ctypes.memmove(target, source, size))

    # Order.

    @takes(c_void_p, c_uint)
    def cuStreamCreate(self, stream, flags):
        self._new(stream, "stream")

    @takes(c_void_p)
    def cuStreamSynchronize(self, stream):
        assert stream == DEFAULT_STREAM
        self.drain()

    @takes(c_void_p, c_uint)
    def cuEventCreate(self, event, flags):
        self._new(event, "event")

    @takes(c_void_p, c_void_p)
    def cuEventRecord(self, event, stream):
        """It keeps a place in the default stream's queue, or the second stream's copies."""
        assert event in self._objects
        self._objects[event] = (
            self._finished + len(self._queue) if stream == DEFAULT_STREAM else list(self._copies)
        )

    @takes(c_void_p, c_void_p, c_uint)
    def cuStreamWaitEvent(self, stream, event, flags):
        if stream == DEFAULT_STREAM:
            self._queue += [copy for copy in self._objects[event] if copy in self._copies]
            self._copies = [copy for copy in self._copies if copy not in self._objects[event]]

    @takes(c_void_p)
    def cuEventSynchronize(self, event):
        assert isinstance(self._objects[event], int), "only the default stream's are simulated"
        self.drain(until=self._objects[event])

    @takes(c_void_p)
    def cuEventDestroy(self, event):
        del self._objects[event]

    # Kernels.

    @takes(c_void_p, c_char_p)
    def cuModuleLoadData(self, module, ptx):
        self._new(module, ptx.decode())

    @takes(c_void_p)
    def cuModuleUnload(self, module):
        del self._objects[module]

    @takes(c_void_p, c_void_p, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        assert f".entry {name.decode()}(" in self._objects[module]
        self._new(function, (module, name.decode()))

    def _launch(self, function, shape, shared, parameters):
        blocks, *rest = shape
        assert 0 < blocks < 2**31 and rest == [1, 1, THREADS, 1, 1] and not shared
        argument = c_uint64.from_address(c_uint64.from_address(parameters).value).value
        module, name = self._objects[function]

        def run(allocations):
            key = ptx, is_sanitized = self._objects[module], self.is_sanitizing
            if key not in self._objects:
                self._objects[key] = Kernels(self.sources[ptx], is_sanitized)
            self._objects[key].launch(name, blocks, argument, allocations)

        return run

    def _queue_kernels(self, kernels):
        """They may use only what is allocated now."""
        self._queue += [functools.partial(run, dict(self.blocks)) for run in kernels]

    @takes(c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p)
    def cuLaunchKernel(self, function, *arguments):
        *shape, shared, stream, parameters, extra = arguments
        assert stream == DEFAULT_STREAM and extra is None
        self._queue_kernels([self._launch(function, shape, shared, parameters)])

    @takes(c_void_p, c_uint)
    def cuGraphCreate(self, graph, flags):
        self._new(graph, [])

    @takes(c_void_p, c_void_p, c_void_p, c_size_t, c_void_p)
    def cuGraphAddKernelNode(self, node, graph, after, count, settings):
        nodes = self._objects[graph]
        earlier = struct.unpack(f"{count}Q", ctypes.string_at(after, 8 * count) if count else b"")
        assert [self._objects[handle] for handle in earlier] == nodes[-1:]
        fields = struct.unpack("Q7IQQ", ctypes.string_at(settings, 56))
        function, *shape, shared, parameters, extra = fields
        assert not extra
        nodes.append(self._launch(function, shape, shared, parameters))
        self._new(node, nodes[-1])

    @takes(c_void_p, c_void_p, c_uint64)
    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        self._new(executable, tuple(self._objects[graph]))

    @takes(c_void_p, c_void_p)
    def cuGraphLaunch(self, executable, stream):
        assert stream == DEFAULT_STREAM and isinstance(self._objects[executable], tuple)
        self._queue_kernels(self._objects[executable])

    @takes(c_void_p)
    def cuGraphDestroy(self, graph):
        assert isinstance(self._objects.pop(graph), list)

    @takes(c_void_p)
    def cuGraphExecDestroy(self, executable):
        assert isinstance(self._objects.pop(executable), tuple)
