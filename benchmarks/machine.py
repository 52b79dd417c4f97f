"""The machine that the benchmarks run on, and the most arithmetic that it can do in a second."""

import ctypes
import os
import platform
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from treadle.compiler.codegen.builder import TextBuilder
from treadle.compiler.codegen.pairs import DotPairs
from treadle.compiler.codegen.values import Value, fma, llvm_type
from treadle.compiler.cpu.target import runnable_targets

ROUNDS = 5_000_000
CHAINS = 12  # Enough independent sums to hide the latency, and few enough for 16 registers.


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_to_cores(count: int) -> None:
    """Binds this process and its children, which is the only way to limit JAX's threads."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def vector_unit(avx2: bool) -> tuple[str, int]:
    """The widest instructions allowed, and the float32 lanes that they have."""
    features = llvm.get_host_cpu_features()
    if features.get("avx512f") and not avx2:
        return "AVX-512", 16
    return ("AVX2", 8) if features.get("avx2") else ("128-bit vectors", 4)


def describe(threads: int, avx2: bool) -> str:
    information = Path("/proc/cpuinfo")
    model = information.exists() and re.search(r"model name\s*: (.*)", information.read_text())
    name = model[1] if model else platform.machine()
    cores = "1 core" if threads == 1 else f"{threads} cores"
    return f"{cores} of {name} ({llvm.get_host_cpu_name()}), {vector_unit(avx2)[0]}"


def peak_flops(threads: int, avx2: bool, in_bfloat16: bool = False) -> float:
    """The best rate of fused multiply-adds on registers, on all the threads at once.

    Without an instruction for pairs of bfloat16, their peak is that of float32.
    """
    instruction = next(iter(runnable_targets().values())).pair_instruction
    pairs = DotPairs(instruction) if instruction and in_bfloat16 and not avx2 else None
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    _, lanes = vector_unit(avx2)
    chains = CHAINS if lanes == 8 else 2 * CHAINS
    target = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), jit=True
    )
    module = llvm.parse_assembly(str(_multiply_add_loop(lanes, chains, pairs)))
    with llvm.create_mcjit_compiler(module, target) as engine, ThreadPoolExecutor(threads) as pool:
        engine.finalize_object()
        spin = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(engine.get_function_address("spin"))
        times = []
        for _ in range(20):
            started = perf_counter()
            list(pool.map(spin, [0.5] * threads))
            times.append(perf_counter() - started)
    return (4 if pairs else 2) * lanes * chains * ROUNDS * threads / min(times)


def _multiply_add_loop(lanes: int, chains: int, pairs: DotPairs | None) -> ir.Module:
    float32, counter = np.dtype(np.float32), ir.IntType(32)
    module = ir.Module()
    function = ir.Function(
        module, ir.FunctionType(llvm_type(float32), [llvm_type(float32)]), "spin"
    )
    entry, loop, done = (function.append_basic_block() for _ in range(3))
    builder = TextBuilder(entry)
    x = Value(builder, function.args[0], float32, 1).splat(lanes)
    builder.branch(loop)

    builder.position_at_end(loop)
    finished = builder.phi(counter)
    sums = [x.holding(builder.phi(x.llvm.type)) for _ in range(chains)]
    updated = [pairs.emit(x, x, total) if pairs else fma(total, x, x) for total in sums]
    for start, (total, update) in enumerate(zip(sums, updated)):
        total.llvm.add_incoming(x.like(start).llvm, entry)
        total.llvm.add_incoming(update.llvm, loop)
    following = builder.add(finished, counter(1))
    finished.add_incoming(counter(0), entry)
    finished.add_incoming(following, loop)
    builder.cbranch(builder.icmp_signed("<", following, counter(ROUNDS)), loop, done)

    # The result depends on every lane of every sum, so that none is optimised away.
    builder.position_at_end(done)
    total = sum(updated).llvm
    lane_values = (builder.extract_element(total, counter(lane)) for lane in range(lanes))
    builder.ret(sum(Value(builder, value, float32, 1) for value in lane_values).llvm)
    return module
