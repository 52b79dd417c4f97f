"""What makes steps fast, asserted without a clock: regions, shared kernels and arena sizes."""

import gc
import tracemalloc

import numpy as np
import pytest

import treadle
from benchmarks import build
from tests.compiler.graphs import evaluate, execute
from tests.compiler.steps import traced_step
from treadle import nn
from treadle.compiler.cpu import report
from treadle.compiler.cpu.target import Target
from treadle.compiler.graph import Graph, Input, Node
from treadle.compiler.loops.nests import Lookup
from treadle.compiler.schedule import tiling
from treadle.compiler.schedule.tiling import Tiling
from treadle.core import primitives as p
from treadle.core.primitives import Combine, TensorType

MEGABYTE = 1 << 20


@pytest.fixture
def explain(monkeypatch, use_threads):
    """Explains a workload for one fixed processor, whatever the host is."""
    target = Target("x86_64-unknown-linux-gnu", "x86-64-v4", "", 16, 32, 48 << 10, MEGABYTE)
    monkeypatch.setattr(report, "current", lambda: target)

    def explain(workload, threads=2):
        use_threads(threads)
        return report.CpuReport(traced_step(workload)[0])

    return explain


def heavy_regions(explanation, rows):
    """The regions along an axis of this size that do more than look at their indices."""
    return [r for r in explanation.routines if r.region.tiling.extent == rows and len(r.body) > 3]


@pytest.mark.parametrize(
    ("workload", "rows"),
    [
        ("tabular:batch=1001", 1001),
        ("pinn:batch=999", 999),
        ("nnue128:batch=5000", 5000),
        ("fm:batch=3000,rows=20000", 3000),
        ("lenet:batch=70", 70),
        ("gpt:batch=14,depth=1", 14),
    ],
)
def test_forward_and_backward_are_one_region_on_both_threads(explain, workload, rows):
    (routine,) = heavy_regions(explain(workload), rows)
    assert routine.region.tiling.chunks == 2


def test_rows_that_are_grouped_afterwards_stay_in_one_region(use_threads):
    use_threads(2)
    model = nn.Sequential(nn.Linear(10, 90), nn.ReLU(), nn.Linear(90, 1))
    step = treadle.compile(lambda x: model(x).view(-1, 20).logsumexp(1).mean().backward())
    assert len(heavy_regions(step.explain(treadle.randn(10_000, 10)), 500)) == 1


def test_a_check_on_the_loss_does_not_part_forward_from_backward(use_threads):
    use_threads(2)
    model = nn.Sequential(nn.Linear(50, 100), nn.ReLU(), nn.Linear(100, 7))
    optimizer = treadle.optim.SGD(model.parameters(), 0.1)

    @treadle.compile
    def step(x, y):
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        treadle.distributions.Normal(loss, 1.0, validate_args=True)
        optimizer.step()

    explanation = step.explain(treadle.randn(4000, 50), treadle.randint(7, (4000,)))
    assert len(explanation.graph.checks) > 1
    assert len(heavy_regions(explanation, 4000)) == 1


def test_threads_do_not_write_alternate_cache_lines(explain):
    """With rows in lanes and one vector of them each, they would."""
    plan = explain("lenet:batch=32").plan
    (routine,) = (r for phase in plan.phases for r in phase if len(r.body) > 20)
    shared = [
        (write, step.row_axis)
        for step in routine.body
        for write in step.nest.writes
        if write.buffer not in plan.layouts.scratch and step.row_axis in write.dimension_of
    ]
    assert shared
    for write, rows in shared:
        assert plan.layouts.home(write.buffer) != write.dimension_of[rows]


@pytest.mark.parametrize("rows", [treadle.arange, range])
def test_picking_one_entry_of_each_row_keeps_rows_in_one_region(use_threads, rows):
    use_threads(2)
    model = nn.Sequential(nn.Linear(10, 90), nn.ReLU(), nn.Linear(90, 12))

    def gradient(x, actions):
        chosen = model(x).view(-1, 4, 3)[rows(len(x)), actions]
        return treadle.autograd.grad(chosen.square().mean(), model[0].weight)[0]

    step, batch = (
        treadle.compile(gradient),
        (treadle.randn(3000, 10), treadle.randint(-4, 4, (3000,))),
    )
    assert len(heavy_regions(step.explain(*batch), 3000)) == 1
    assert treadle.allclose(step(*batch), gradient(*batch), atol=1e-6)


def test_workers_that_share_out_a_layer_each_scale_the_batch(use_threads):
    use_threads(2)
    model = nn.Sequential(nn.Linear(600, 128), nn.ReLU(), nn.Linear(128, 3))

    def gradient(images, rows):
        loss = model(images[rows] / 255).square().mean()
        return treadle.autograd.grad(loss, model[0].weight)[0]

    batch = treadle.randint(256, (5000, 600)).byte(), treadle.arange(0, 5000, 90)
    step = treadle.compile(gradient)
    explanation = step.explain(*batch)
    scalings = [s for r in explanation.routines for s in r.setup if s.nest.points == 56 * 600]
    assert any(s.nest.reads[-1].lookups for s in scalings)
    assert treadle.allclose(step(*batch), gradient(*batch), atol=1e-6)


def test_a_tiny_step_is_one_phase_on_one_thread(explain):
    explanation = explain("tiny")
    assert len(explanation.plan.phases) == 1
    assert explanation.linker.workers == 1


def test_a_parameter_and_its_moments_are_updated_in_one_loop(explain):
    plan = explain("tabular").plan
    stored = [
        sum(write.buffer in plan.lowered.stores for write in step.nest.writes)
        for phase in plan.phases
        for routine in phase
        for step in routine.body
        if step.nest.variables
    ]
    assert sum(count >= 3 for count in stored) == 6


@pytest.mark.parametrize(
    ("workload", "most"),
    [("tabular", MEGABYTE), ("nnue128", 2 * MEGABYTE), ("lenet", 4 * MEGABYTE)],
)
def test_the_arena_does_not_grow_with_the_batch(explain, workload, most):
    assert explain(f"{workload}:batch=40960").arena_bytes <= most


def test_a_large_table_is_not_copied_for_each_thread(explain):
    few, many = (explain("fm:rows=1000000", threads).arena_bytes for threads in (2, 64))
    table = 1_000_000 * 16 * 4
    assert max(few, many) <= 1.5 * table


def test_a_large_and_wide_table_is_shared_out_by_columns(explain):
    """Owners of its rows would get uneven shares, and each would scan every index."""
    regions = [routine.region for routine in explain("nnue1024:inputs=7680").routines]
    assert not any(isinstance(axis, Lookup) for x in regions for axis in x.nests.values())


@pytest.mark.parametrize("workload", ["pinn:batch=16384", "nnue128", "lenet:batch=1024", "wide"])
def test_sixty_four_threads_share_nearly_all_the_work(explain, workload):
    shares = [
        (step.nest.points, routine.region.tiling.largest_share)
        for routine in explain(workload, threads=64).routines
        for step in routine.body
    ]
    serial = sum(points * share for points, share in shares) / sum(n for n, _ in shares)
    assert serial < 2.2 / 64


def test_the_steps_of_an_unrolled_loop_share_their_kernels(explain):
    short, long = (explain(f"forecaster:steps={steps}", threads=1) for steps in (20, 60))
    assert len(long.linker.kernels) <= len(short.linker.kernels) + 10


def test_steady_steps_allocate_nothing_that_stays():
    run = build("tabular:batch=19")

    def memory_after(steps):
        for _ in range(steps):
            run.step(*run.batches[0]).item()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    memory_after(3)
    tracemalloc.start()
    try:
        before = memory_after(100)
        assert memory_after(5000) - before < 1000
    finally:
        tracemalloc.stop()


def test_every_stage_prints():
    model = nn.Sequential(nn.Linear(30, 200), nn.Tanh(), nn.Linear(200, 3))
    forward = treadle.compile(treadle.no_grad()(lambda x: model(x).softmax(1).sort(0)[0]))
    x = treadle.randn(2000, 30)
    explanation = forward.explain(x)
    for part in ("Contract", "2000 rows in tiles of", "tanh(", "lanes", "host call", "Arena:"):
        assert part in str(explanation)
    assert "define" in explanation.llvm_ir()
    assert "kernel_0" in explanation.assembly()
    profile = str(forward.profile(x))
    assert "GFLOP/s" in profile
    assert "test_structure.py:" in profile


def test_a_matrix_with_ragged_rows_is_updated_in_one_flat_loop(explain):
    calls = [
        call
        for own in explain("word_vectors").linker.calls.values()
        for call in own[1]
        if len(call.kernel.writes) >= 3 and len(call.step.nest.variables) == 2
    ]
    assert [len(call.kernel.extents) for call in calls] == [1, 1]


def test_the_search_for_tiles_does_not_grow_with_a_tensor(monkeypatch, use_threads):
    use_threads(2)
    tried = []
    monkeypatch.setattr(tiling, "Tiling", lambda *sizes: tried.append(sizes) or Tiling(*sizes))
    types = TensorType((3 * 10**9,), np.dtype("u1")), TensorType((2,), np.dtype("i8"))
    table, index = (Node(Input(*each)) for each in enumerate(types))
    written = Node(p.Scatter(Combine.SET), (table, index, Node(p.Cast(table.dtype), (index,))))
    report.CpuReport(Graph(types, (), {0: written}, ()))
    assert 0 < len(tried) < 500


@pytest.mark.parametrize("batch", [24, 36, 50])
def test_a_convolution_fills_its_vectors_at_any_batch_size(explain, batch):
    explanation = explain(f"lenet:batch={batch}")
    (routine,) = heavy_regions(explanation, batch)
    assert routine.region.tiling.largest_share == 0.5
    heaviest = max(explanation.linker.calls[routine][1], key=lambda call: call.step.nest.points)
    assert heaviest.kernel.extents[heaviest.kernel.lane] >= 96


def test_tiles_whose_rows_are_not_padded_agree_with_numpy(use_threads):
    use_threads(2)
    graph, inputs = traced_step("lenet:batch=36", warm_up=2)
    for ours, theirs in zip(execute(graph, inputs), evaluate(graph, inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4 * np.abs(theirs).max())


def test_a_step_without_checks_still_tries_its_batch_axis(explain):
    """Code without a decorator checks its indices apart, so fewer nests share the batch."""
    graph = explain("fm").graph
    unchecked = report.CpuReport(Graph(graph.inputs, graph.outputs, graph.stores, ()))
    assert unchecked.pipeline.schedule.cycles <= report.CpuReport(graph).pipeline.schedule.cycles


def test_a_hundred_units_are_shared_out_evenly(explain):
    (first, *_) = heavy_regions(explain("mnist:batch=100,hidden=100"), 100)
    assert first.region.tiling.largest_share == 0.5


@pytest.mark.parametrize("mask_shape", [(), (5, 1, 1, 1), (3, 1, 1), (1, 1, 7, 1), (3,)])
def test_masked_windows_are_not_built_in_memory_unless_the_mask_varies_along_them(mask_shape):
    numbers = np.random.default_rng(0)
    arrays = [numbers.standard_normal((5, 3, 9), np.float32), np.array(numbers.random(mask_shape))]
    types = tuple(TensorType(array.shape, array.dtype) for array in arrays)
    x, level = (Node(Input(position, type_)) for position, type_ in enumerate(types))
    mask = Node(p.Less(), (level, Node(p.Constant(np.array(0.7)))))
    zero = Node(p.Constant(np.array(0, np.float32)))
    graph = Graph(types, (Node(p.Where(), (mask, Node(p.Window(2, 3, 1), (x,)), zero)),), {}, ())
    is_constant = mask_shape[-2:] in ((), (1, 1))
    assert ("window_last" in report.CpuReport(graph).rewrites) == is_constant
    np.testing.assert_array_equal(execute(graph, arrays)[0], evaluate(graph, arrays)[0])


def test_rows_that_wait_for_a_batch_statistic_are_not_priced_as_traded(explain):
    assert explain("credit_risk").linker.workers == 2
