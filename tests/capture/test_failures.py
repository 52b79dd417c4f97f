"""What prevents skipping is named with its line, and a call that fails changes no tensor."""

import collections
import gc
import itertools
import queue
import random
import time
import traceback
import types
from functools import partial

import numpy as np
import pytest

import treadle
from tests.capture.replay import assert_same, grads, snapshot, training_step
from treadle import nn, optim, tensor
from treadle.compiler.cpu import program
from treadle.compiler.cpu.program import Program
from treadle.nn import functional as F

calls = 0
holder = nn.Module()
holder.count = 0
counts = {"steps": 0}
namespace = types.SimpleNamespace(count=0)
losses, recent, sizes = [], collections.deque(), set()
array = np.zeros(2)
own_random, own_generator = random.Random(0), np.random.default_rng(0)
numbers = itertools.count()


def count_calls(x):
    global calls
    calls += 1


def count_in_attribute(x):
    holder.count += 1


def count_in_item(x):
    counts["steps"] += 1


def count_in_namespace(x):
    namespace.count += 1


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.sum().item(), "item"),
        (lambda x: x if x.sum() > 0 else -x, "truth test"),
        (lambda x: x.numpy(), "numpy"),
        (lambda x: x[x > 0], "boolean mask"),
        (lambda x: x.nonzero(), "nonzero"),
        (count_calls, "change to calls"),
        (count_in_attribute, "change to holder.count|attribute __setattr__"),
        (count_in_item, r"change to counts\['steps'\]"),
        (count_in_namespace, "change to namespace.count"),
        (lambda x: losses.append(x), "losses"),
        (lambda x: recent.append(x), "recent"),
        (lambda x: sizes.add(len(sizes)), "sizes"),
        (lambda x: array.fill(1), "array"),
        (lambda x: treadle.from_numpy(np.zeros(2)).add_(x), "np.zeros"),
        (lambda x: x * random.random(), "random.random"),
        (lambda x: x * own_random.random(), "own_random"),
        (lambda x: x * np.random.rand(), "np.random.rand"),
        (lambda x: x * own_generator.normal(), "own_generator"),
        (lambda x: x * next(numbers), "numbers"),
        (lambda x: x * time.time(), "time.time"),
        (lambda x: print(end=""), "print"),
        (lambda x: x * getattr(namespace, "cou" + "nt".lower()), "getattr"),
        (lambda x: x * len(namespace.__dict__), "__dict__"),
        (lambda x: x * id(x), "id"),
        (lambda x: treadle.manual_seed(0), "manual_seed"),
    ],
)
def test_what_makes_the_python_run(function, cause):
    line = max(line for _, _, line in function.__code__.co_lines() if line)
    with pytest.raises(RuntimeError, match=cause) as caught:
        treadle.compile(function, fullgraph=True)(treadle.ones(2))
    assert str(caught.value).endswith(f"{__file__}:{line}")
    explanation = treadle.compile(function).explain(treadle.ones(2))
    assert not explanation.skips_python and explanation.obstacle.line == f"{__file__}:{line}"


def test_fullgraph_refuses_a_float_that_keeps_changing():
    function = treadle.compile(lambda x, scale: x * scale, fullgraph=True)
    with pytest.raises(RuntimeError, match="argument 1, which keeps changing"):
        for i in range(1, 6):
            assert function(treadle.ones(1), i / 8).item() == i / 8


def test_a_refused_call_changes_no_tensor():
    run = Run()
    before = run.state()
    with pytest.raises(RuntimeError, match="losses"):
        treadle.compile(lambda x: losses.append(run.eager_step(x)), fullgraph=True)(
            tensor([0, 1, 2])
        )
    assert_same(run.state(), before)


def test_values_that_never_vary_can_be_read():
    function = treadle.compile(lambda x: x[treadle.arange(4) % 2 == 0] * int(tensor(3) + 1))
    assert function(treadle.arange(4)).tolist() == [0, 8]


def test_a_tensor_that_leaves_by_another_route_has_its_values():
    outlet = queue.SimpleQueue()
    function = treadle.compile(lambda x: outlet.put(x * 2))
    for i in range(3):
        function(tensor(i))
    assert [outlet.get().item() for _ in range(3)] == [0, 2, 4]


def test_the_functions_own_except_handles_a_bad_index():
    table = nn.Embedding(3, 1)

    @treadle.compile
    def look_up(index):
        try:
            return table(index + 1).sum()
        except IndexError:
            return tensor(-1.0)

    for index in (0, 1, 2, 0, 2):
        expected = -1 if index == 2 else table.weight[index + 1].item()
        assert look_up(tensor([index])).item() == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ x,
        lambda x: x + x.t(),
        lambda x: x @ x.t().double(),
        lambda x: F.cross_entropy(x, treadle.zeros(5, dtype=treadle.int64)),
        lambda x: x[:1].expand(2, 3).add_(1),
        lambda x: x.t().view(-1),
    ],
)
def test_mismatches_raise_as_they_do_eagerly(function):
    with pytest.raises((RuntimeError, ValueError)) as eager:
        function(treadle.ones(2, 3))
    with pytest.raises(eager.type) as compiled:
        treadle.compile(function)(treadle.ones(2, 3))
    assert str(compiled.value) == str(eager.value)
    lines = [
        frame.lineno for frame in traceback.extract_tb(compiled.tb) if frame.name == "<lambda>"
    ]
    assert lines[0] == function.__code__.co_firstlineno


def test_memory_that_cannot_be_written():
    function = treadle.compile(lambda x, y: x.add_(1) + y.sum())
    memory = np.zeros(3, np.float32)
    function(memory[:2], np.zeros(2, np.float32))
    assert function(memory[:2], memory[1:]).tolist() == [4, 4]
    with pytest.raises(RuntimeError, match="single memory location"):
        function(treadle.zeros(1).expand(2), treadle.zeros(2))
    with pytest.raises(ValueError, match="read-only"):
        function(np.frombuffer(bytes(8), np.float32), np.zeros(2, np.float32))
    assert memory.tolist() == [2, 2, 0]


def test_a_loss_that_broadcasts_warns():
    with pytest.warns(UserWarning, match="size"):
        loss = treadle.compile(F.mse_loss)(tensor([[0.0], [4.0]]), tensor([0.0, 4.0]))
    assert loss.item() == 8


class Run:
    """A training run with every kind of state: weights, moments, buffers and draws."""

    def __init__(self):
        treadle.manual_seed(0)
        self.model = nn.Sequential(nn.Embedding(3, 2), nn.BatchNorm1d(2), nn.Dropout(0.1))
        self.optimizer = optim.Adam(self.model.parameters(), lr=0.1)
        self.total = treadle.zeros(())
        self.step = treadle.compile(self.eager_step)

    def eager_step(self, index):
        step = training_step(self.model, self.optimizer)
        self.total.add_(step(index, treadle.ones(3, 2)).detach())

    def state(self):
        tensors = self.model.state_dict(), grads(self.model), treadle.get_rng_state(), self.total
        return snapshot((tensors, self.optimizer.state_dict()))


@pytest.mark.parametrize("bad", [3, -1])
def test_a_bad_index_changes_nothing(bad):
    run = Run()
    for _ in range(5):
        before = run.state()
        with pytest.raises(IndexError, match=f"index {bad} "):
            run.step(tensor([0, bad, 1]))
        assert_same(run.state(), before)
        run.step(tensor([0, 2, 1]))


def test_plain_indexing_wraps_and_integer_division_checks():
    function = treadle.compile(lambda x, i, d: x[i] // d)
    assert function(treadle.arange(3), tensor([-1]), tensor(1)).item() == 2
    with pytest.raises(IndexError):
        function(treadle.arange(3), tensor([3]), tensor(1))
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        function(treadle.arange(3), tensor([0]), tensor(0))


def test_an_interrupt_leaves_whole_steps(monkeypatch):
    index, reference = tensor([0, 2, 1]), Run()
    expected = [reference.state()]
    for _ in range(5):
        reference.step(index)
        expected.append(reference.state())
    moments, native = itertools.cycle(["before", "after"]), Program._native

    def interrupted(run):
        if next(moments) == "after":
            run()
        raise KeyboardInterrupt

    monkeypatch.setattr("treadle.compiler.program._by_structure", {})
    monkeypatch.setattr(Program, "_native", lambda *args: partial(interrupted, native(*args)))
    run = Run()
    for attempt in range(1, 11):
        with pytest.raises(KeyboardInterrupt):
            run.step(index)
        assert_same(run.state(), expected[attempt // 2])


def test_an_interrupt_that_hides_an_error_does_not_fail_the_next_call(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(program, "_fail", interrupt)
    x = nn.Parameter(treadle.arange(1001.0))
    pick = treadle.compile(lambda index: x[index + x.argsort()[:1]])  # The sort comes first.
    with pytest.raises(KeyboardInterrupt):
        pick(tensor([1001]))
    try:
        found = pick(tensor([7]))
    except KeyboardInterrupt:  # pytest would take it for the user's.
        pytest.fail("the earlier failure was raised again")
    assert found.tolist() == [7]


def test_an_interrupted_trace_leaves_no_mark():
    run, members = Run(), dict(vars(nn.Embedding))

    def interrupted(index):
        run.eager_step(index)
        raise KeyboardInterrupt

    before = run.state()
    with pytest.raises(KeyboardInterrupt):
        treadle.compile(interrupted)(tensor([0, 1, 2]))
    assert_same(run.state(), before)
    assert dict(vars(nn.Embedding)) == members


def test_a_collection_does_not_prevent_skipping():
    threshold = gc.get_threshold()
    gc.callbacks.append(lambda phase, info: None)
    gc.set_threshold(1)
    try:
        double = treadle.compile(lambda x: [[x], [x]][0][0] * 2, fullgraph=True)
        assert double(treadle.ones(1)).item() == 2
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.pop()
    assert gc.isenabled()
