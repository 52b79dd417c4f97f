"""Kernels of different sizes share code: within a program, between programs, and on disk."""

import numpy as np
import pytest

from tests.compiler.graphs import evaluate, execute
from tests.compiler.steps import traced_step
from treadle.compiler.cpu import jit, linker, store
from treadle.compiler.cpu.program import Program
from treadle.compiler.cpu.target import current, runnable_targets
from treadle.compiler.graph import Graph, Input, Node
from treadle.compiler.pipeline import CpuPipeline
from treadle.core import primitives as p
from treadle.core.primitives import Combine, TensorType


@pytest.fixture
def compiled(monkeypatch, tmp_path, use_threads):
    """Starts with no code anywhere, and lists how many kernels each build compiles."""
    use_threads(2)
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(store, "_in_memory", {})
    counts, compile_templates = [], linker.compile_templates

    def counting(names, target):
        counts.append(len(names))
        return compile_templates(names, target)

    monkeypatch.setattr(linker, "compile_templates", counting)
    return counts


def side_by_side(function, shapes, dtype="f4"):
    """One graph that applies `function` to an array of each shape, and those arrays."""
    numbers = np.random.default_rng(0)
    arrays = [numbers.integers(-3, 4, shape).astype(dtype) for shape in shapes]
    types = tuple(TensorType(x.shape, x.dtype) for x in arrays)
    outputs = tuple(function(Node(Input(*each))) for each in enumerate(types))
    return Graph(types, outputs, {}, ()), arrays


def squares(x):
    return Node(p.Multiply(), (x, x))


def evens(x):
    return Node(p.Slice((range(0, x.shape[0], 2),)), (x,))


FUNCTIONS = {
    "elementwise": (squares, lambda n: (n,)),
    "sum": (lambda x: Node(p.Reduce(Combine.ADD, (0,)), (squares(x),)), lambda n: (n,)),
    "maximum": (lambda x: Node(p.Reduce(Combine.MAX, (1,)), (x,)), lambda n: (n, 21)),
    "product": (lambda x: Node(p.Contract((0, 1), (0, 2), (1, 2)), (x, x)), lambda n: (n, 19)),
    "transposition": (lambda x: Node(p.Permute((1, 0)), (x,)), lambda n: (n, 151 - n)),
}


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("name", runnable_targets())
def test_shared_code_is_right_at_every_length(name, function, use_threads):
    use_threads(1)
    target, (function, shape_of) = runnable_targets()[name], FUNCTIONS[function]
    graph, arrays = side_by_side(function, map(shape_of, range(2, 150, 3)))
    for ours, theirs in zip(execute(graph, arrays, target), evaluate(graph, arrays), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "?"])
@pytest.mark.parametrize("name", runnable_targets())
def test_every_other_element_is_loaded_without_a_gather_and_within_bounds(name, dtype):
    target, lengths = runnable_targets()[name], (1, 2, 3, 5, 8, 9, 16, 17, 31, 70)
    graph, arrays = side_by_side(evens, [(2 * n - 1,) for n in lengths], dtype)
    linked = CpuPipeline(graph, target, 1).link()
    assert "gather" not in linked.source(linked.kernels)
    assert dtype == "f8" or any(kernel.lane is not None for kernel in linked.instances)
    for ours, theirs in zip(execute(graph, arrays, target), evaluate(graph, arrays), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("name", runnable_targets())
def test_long_loops_differ_only_in_their_last_block(name):
    target = runnable_targets()[name]
    graph, _ = side_by_side(squares, [(length,) for length in range(200, 400)])
    tails = 1 if target.has_mask_registers else target.lanes
    assert len(CpuPipeline(graph, target, 1).link().kernels) == 2 * tails  # Blocks of 2 vectors.


@pytest.mark.parametrize("forgotten", [False, True], ids=["in memory", "on disk"])
def test_another_batch_size_reuses_most_kernels(compiled, forgotten, monkeypatch):
    Program(traced_step("tabular:batch=512")[0])
    if forgotten:
        store._in_memory.clear()
    else:
        monkeypatch.setenv("TREADLE_CACHE_DIR", __file__)  # No folder can be made there.
    graph, arrays = traced_step("tabular:batch=1280")
    for ours, theirs in zip(execute(graph, arrays), evaluate(graph, arrays), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)
    assert compiled[-1] <= compiled[0] / 3


def test_the_kernels_kept_in_memory_are_bounded(compiled, monkeypatch):
    monkeypatch.setattr(store, "MOST_IN_MEMORY", 2)
    for primitive in (p.Exp(), p.Abs(), p.Negate(), p.Sqrt()):
        Program(side_by_side(lambda x, f=primitive: Node(f, (x,)), [(5,)])[0])
    assert len(store._in_memory[current()]) == 2


def test_a_kernel_that_takes_a_tiny_share_of_the_step_gets_a_small_block():
    def largest_block(*rows):
        graph, _ = side_by_side(FUNCTIONS["product"][0], [(n, n) for n in rows])
        instances = CpuPipeline(graph, current(), 1).link().instances
        (form,) = {x.template.form for k, x in instances.items() if k.extents == (32, 32, 32)}
        return np.prod(form.blocking.counts)

    assert largest_block(32, 700) < largest_block(32)


def test_an_error_on_a_compiling_thread_reaches_the_caller(monkeypatch, use_threads):
    use_threads(4)
    linked = CpuPipeline(traced_step("tiny")[0], current(), 1).link()
    object_code = jit.object_code

    def failing(source, target):
        return object_code("not IR" if '"kernel_0"' in source else source, target)

    monkeypatch.setattr(jit, "object_code", failing)
    with pytest.raises(RuntimeError, match="parsing error"):
        linked.image()
