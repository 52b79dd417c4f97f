"""Kernels give what NumPy gives, on any graph and however it is cut up."""

import re

import numpy as np
import pytest

import treadle
from tests.compiler.graphs import RandomGraph, evaluate
from tests.compiler.test_rounding import assert_rounds_as_numpy, exact_case
from treadle.compiler.cuda.report import CudaReport
from treadle.compiler.graph import Graph, Input, Node
from treadle.core.devices import CUDA
from treadle.core.primitives import Transfer

# The estimates decide how a graph is cut up, and each of these sends small ones down other paths.
COSTS = {
    "usual": {},
    "tiles": {"SMALL_STEP_CYCLES": 0, "LAUNCH_CYCLES": 1e9, "THREADS": 8},
    "mixed": {"SMALL_STEP_CYCLES": 0, "LAUNCH_CYCLES": 20, "THREADS": 32},
    "grid": {"SMALL_STEP_CYCLES": 0, "LAUNCH_CYCLES": -1e9},
}


def on_gpu(graph):
    copies = {}
    for node in graph.nodes_as_written:
        primitive = node.primitive
        if isinstance(primitive, Input):
            primitive = Input(primitive.position, primitive.type, device=CUDA)
        copies[node] = Node(primitive, tuple(copies[x] for x in node.operands))
    ends = {node: Node(Transfer(device=CUDA), (copy,)) for node, copy in copies.items()}
    stores = {position: ends[node] for position, node in graph.stores.items()}
    outputs, checks = [ends[x] for x in graph.outputs], [copies[x] for x in graph.checks]
    return Graph(graph.inputs, tuple(outputs), stores, tuple(checks))


def execute(graph, inputs):
    from treadle.compiler.cuda.program import Program

    tensors = [treadle.tensor(x, device="cuda") for x in inputs]
    outputs = [treadle.tensor(np.full(x.shape, 77, x.dtype), device="cuda") for x in graph.outputs]
    program = Program(on_gpu(graph))
    program.addresses[: len(tensors + outputs)] = [x.data_ptr() for x in tensors + outputs]
    program.run()
    return [x.cpu().numpy() for x in outputs + tensors]


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("costs", COSTS)
def test_kernels_agree_with_numpy(sanitized_gpu, costs, seed, monkeypatch):
    for name, value in COSTS[costs].items():
        monkeypatch.setattr(f"treadle.compiler.cuda.tiling.{name}", value)
    dtype = treadle.bfloat16.numpy if seed % 5 == 4 else None
    case = RandomGraph(seed + 1000 * list(COSTS).index(costs), dtype=dtype)
    found, expected = execute(case.graph, case.inputs), evaluate(case.graph, case.inputs)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("seed", range(6))
def test_each_operation_is_rounded(sanitized_gpu, seed):
    assert_rounds_as_numpy(execute, seed)


def test_the_driver_may_not_fuse_what_is_rounded():
    """It is free to fuse only the instructions that name no rounding."""
    ptx = CudaReport(on_gpu(exact_case(1)[0]), processors=4).assembly()
    assert "mul.rn.f" in ptx
    assert not re.search(r"\b(fma|(mul|add|sub)\.f)", ptx)


def test_the_sanitizer_sees_a_missing_barrier(stand_in, monkeypatch):
    monkeypatch.setattr("treadle.compiler.cuda.hardware.barrier", lambda builder: None)
    stand_in.is_sanitizing = True
    centred = treadle.compile(lambda x: x - x.mean())
    with pytest.raises(RuntimeError, match="CUDA_ERROR_UNKNOWN"):
        centred(treadle.ones(200).cuda()).cpu()
    assert "threads race" in stand_in.faults.pop()
