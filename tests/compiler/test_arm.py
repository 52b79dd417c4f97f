"""Code for 64-bit Arm: always generated, and run under qemu-user where that is installed."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest
from llvmlite import binding, ir

from tests.compiler.graphs import RandomGraph, evaluate
from tests.compiler.steps import traced_step
from treadle.compiler.codegen import instructions as code
from treadle.compiler.cpu import driver, jit
from treadle.compiler.cpu.protocol import WORD, Call, Pool
from treadle.compiler.cpu.target import Target
from treadle.compiler.pipeline import CpuPipeline

binding.initialize_all_targets()
binding.initialize_all_asmprinters()

ARM = Target("aarch64-unknown-linux-gnu", "generic", "+neon", lanes=4, registers=32)
LINKER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
ELF_MACHINE, AARCH64 = 18, 183

needs_emulator = pytest.mark.skipif(
    not (shutil.which(LINKER) and shutil.which(EMULATOR)),
    reason="needs Debian's gcc-aarch64-linux-gnu and qemu-user",
)


def emulate(graph, inputs, folder):
    """Links the image with a `main` that reads all of memory, runs, and writes it back."""
    image = CpuPipeline(graph, ARM, threads=2).link().image()
    if len(image.segments) != 1:
        pytest.skip("this graph calls back into NumPy")
    pool = np.zeros(Pool.SIZE, np.int64)
    pool[Pool.LEADER] = 1  # As if the helpers were taken, so one thread runs every job.
    blocks = [*inputs, *(np.zeros(*node.type) for node in graph.outputs)]
    blocks += [np.frombuffer(*fixture) for fixture in image.fixtures]
    blocks += [np.zeros(image.arena_bytes, np.uint8)]
    slots = np.zeros(len(blocks) + 1 + image.kernels, np.int64)
    call = np.zeros(len(Call), np.int64)
    call[Call.PROGRAM] = image.segments[0]
    parts = [*blocks, np.frombuffer(image.table, np.uint8), pool, slots, call]
    chunks = [part.tobytes() + bytes(-part.nbytes % 64) for part in parts]
    *starts, table_at, pool_at, slots_at, call_at, size = np.cumsum([0, *map(len, chunks)]).tolist()

    module = ir.Module()
    builder, _ = code.define(module, "main", ir.FunctionType(code.I32, []))

    def function(name, *arguments):
        signature = ir.FunctionType(code.I64, [argument.type for argument in arguments])
        return builder.call(ir.Function(module, signature, name), arguments)

    def link(place, pointer):
        builder.store(builder.ptrtoint(pointer, code.I64), code.advance(builder, memory, place))

    memory = builder.inttoptr(function("aligned_alloc", code.I64(64), code.I64(size)), code.POINTER)
    function("read", code.I32(0), memory, code.I64(size))
    for slot, start in enumerate(starts):
        link(slots_at + WORD * slot, code.advance(builder, memory, start))
    for number in range(image.kernels):
        kernel = ir.Function(module, ir.FunctionType(ir.VoidType(), []), f"kernel_{number}")
        link(slots_at + WORD * (len(blocks) + 1 + number), kernel)
    places = {Call.TABLE: table_at, Call.SLOTS: slots_at, Call.POOL: pool_at}
    for field, start in (places | {Call.FAILED: starts[-2]}).items():
        link(call_at + WORD * field, code.advance(builder, memory, start))
    failed = function("run", code.advance(builder, memory, call_at))
    function("write", code.I32(1), memory, code.I64(size))
    builder.ret(builder.trunc(failed, code.I32))

    objects = [
        *image.objects,
        *(jit.object_code(s, ARM) for s in (str(module), str(driver.shared_module(ARM)))),
    ]
    for number, content in enumerate(objects):
        (folder / f"{number}.o").write_bytes(content)
    subprocess.run([LINKER, "-static", *folder.glob("*.o"), "-o", folder / "step"], check=True)
    (folder / "before").write_bytes(b"".join(chunks))
    with open(folder / "before") as before, open(folder / "after", "w") as after:
        subprocess.run([EMULATOR, folder / "step"], stdin=before, stdout=after, check=True)
    final = (folder / "after").read_bytes()
    arrays = [np.ndarray(b.shape, b.dtype, final, start) for b, start in zip(blocks, starts)]
    return arrays[len(inputs) : len(inputs) + len(graph.outputs)] + arrays[: len(inputs)]


def test_a_training_step_assembles():
    graph, _ = traced_step("lenet:batch=9")
    for content in CpuPipeline(graph, ARM, threads=2).link().image().objects:
        assert ctypes.c_uint16.from_buffer_copy(content, ELF_MACHINE).value == AARCH64


@needs_emulator
@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_agree_with_numpy(seed, tmp_path):
    case = RandomGraph(seed)
    actual = emulate(case.graph, case.inputs, tmp_path)
    for ours, theirs in zip(actual, evaluate(case.graph, case.inputs), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@needs_emulator
@pytest.mark.parametrize(
    "workload",
    ["pinn:batch=67", "lenet:batch=9", "nnue128:batch=99", "gpt:batch=2,depth=1,positions=19"],
)
def test_training_steps_agree_with_numpy(workload, tmp_path):
    graph, inputs = traced_step(workload, warm_up=2)
    for ours, theirs in zip(emulate(graph, inputs, tmp_path), evaluate(graph, inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4 * np.abs(theirs).max())
