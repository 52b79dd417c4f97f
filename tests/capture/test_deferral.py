"""Undecorated code behaves the same before and after it becomes hot, and is compiled when it is."""

import gc
import math
import os
import pickle
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import treadle
from tests.capture.replay import assert_same, snapshot, training_step
from treadle import autograd, nn, optim, randint, randn, tensor
from treadle.compiler.capture import cuts
from treadle.compiler.cpu.program import Program
from treadle.nn import functional as F

INTERPRETED = 20  # At this threshold a small stretch is deferred from its third run, on NumPy.


@pytest.fixture(autouse=True)
def seeded():
    treadle.manual_seed(0)


def agrees(program, threshold=0):
    """Runs a generator on NumPy alone, and then with each stretch deferred once seen."""
    runs = []
    for each in (math.inf, threshold):
        treadle.set_hot_threshold(each)
        treadle.manual_seed(0)
        with treadle.Flushes() as flushes:
            runs.append([snapshot(seen) for seen in program()])
    assert_same(runs[1], runs[0])
    assert threshold or sum(x.native for x in flushes.tallies.values()), "nothing was compiled"


def is_pending(x):
    return not isinstance(x._data, np.ndarray)


def stretches(loop, steps=4):
    """Where a hot loop flushes, as the number of times for each cause."""
    treadle.set_hot_threshold(INTERPRETED)
    for i in range(16):
        loop(i)
    with treadle.Flushes() as flushes:
        for i in range(16, 16 + steps):
            loop(i)
    assert all(tally.deferred == tally.count for tally in flushes.tallies.values()), flushes
    return {cause: tally.count // steps for (_, cause), tally in flushes.tallies.items()}


def leaf(*shape):
    return randn(*shape, dtype=treadle.float64, requires_grad=True)


def wide():
    return leaf(129, 131)


COMPOSITES = {
    "linear": lambda: (F.linear, leaf(5, 3), leaf(2, 3), leaf(2)),
    "convolution": lambda: (nn.Conv2d(2, 3, 3, padding=1).double(), leaf(2, 2, 5, 5)),
    "transposed": lambda: (nn.ConvTranspose1d(2, 3, 3, stride=2).double(), leaf(2, 2, 5)),
    "max pool": lambda: (nn.MaxPool2d(2), leaf(2, 2, 5, 5)),
    "average pool": lambda: (nn.AvgPool1d(3, 2, 1), leaf(2, 2, 7)),
    "attention": lambda: (F.scaled_dot_product_attention, *leaf(3, 2, 5, 4)),
    "sparse layer": lambda: (F.sparse_linear, randint(-1, 6, (4, 3)), leaf(6, 2)),
    "embedding": lambda: (F.embedding, randint(6, (4, 3)), leaf(6, 2), 1),
    "layer norm": lambda: (nn.LayerNorm(3).double(), leaf(4, 3)),
    "batch norm": lambda: (nn.BatchNorm1d(3).double(), leaf(4, 3)),
    "group norm": lambda: (nn.GroupNorm(2, 4).double(), leaf(2, 4, 3)),
    "dropout": lambda: (F.dropout, leaf(4, 3)),
    "cross entropy": lambda: (F.cross_entropy, leaf(4, 3), randint(3, (4,))),
    "logit loss": lambda: (F.binary_cross_entropy_with_logits, leaf(4), leaf(4).sigmoid()),
    "squared error": lambda: (F.mse_loss, leaf(4), leaf(4)),
    "gelu": lambda: (F.gelu, leaf(4)),
    "lstm": lambda: (lambda x: nn.LSTM(2, 3).double()(x)[0], leaf(3, 2, 2)),
    "gru": lambda: (lambda x: nn.GRU(2, 3).double()(x)[0], leaf(3, 2, 2)),
    "relu in place": lambda: (lambda x: F.relu(x * 1, inplace=True), wide()),
    "clamped square": lambda: (lambda x: x.clamp(0.0, 1.0) ** 2, wide()),
    "saturating": lambda: (lambda x: x.tanh().sigmoid(), wide()),
    "softmax": lambda: (lambda x: x.softmax(0) + x.log_softmax(1), wide()),
    "reductions": lambda: (lambda x: x.t().sum(0) + x.amax(1), wide()),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_values_and_two_derivatives(name):
    def program():
        for _ in range(4):
            function, *arguments = COMPOSITES[name]()
            inputs = [x for x in arguments if treadle.is_tensor(x) and x.requires_grad]
            result = function(*arguments)
            first = autograd.grad(result.sin().sum(), inputs, create_graph=True)
            second = autograd.grad(sum(grad.square().sum() for grad in first), inputs)
            yield result, first, second

    agrees(program)


@pytest.mark.parametrize(
    "kind", [optim.SGD, optim.AdamW, optim.RAdam, optim.RMSprop, optim.Adagrad, optim.SparseAdam]
)
def test_training_under_a_schedule(kind):
    def program():
        model = nn.Embedding(5, 2, sparse=kind is optim.SparseAdam)
        optimizer = kind(model.parameters(), lr=0.1)
        step = training_step(model, optimizer)
        for i in range(10):
            optimizer.param_groups[0]["lr"] = 0.1 / (i + 1)
            yield step(randint(5, (3,)), randn(3, 2)), model.weight

    agrees(program)


def test_edits_that_numpy_allows_are_allowed():
    def program():
        x = wide()
        for function in (treadle.tanh, treadle.relu, treadle.sum, F.dropout) * 3:
            operand = x * 1
            result = function(operand)
            operand.zero_()
            yield autograd.grad(result.sum(), x)
        total = x.sum()
        yield autograd.grad(total, x), autograd.grad(total, x)

    agrees(program)


def test_errors_are_numpys_and_do_not_stop_the_compiling():
    def program():
        table = leaf(3, 2)
        for index in (0, 1, 3, 1):
            try:
                yield F.embedding(treadle.tensor([index]), table)
            except IndexError as error:
                yield str(error)

    agrees(program)


def test_a_whole_step_is_one_stretch_whatever_its_offsets_and_floats():
    model, x, y = nn.Sequential(nn.Linear(3, 4), nn.Dropout()), randn(99, 3), randint(4, (99,))
    optimizer = optim.AdamW(model.parameters())

    def loop(i):
        optimizer.param_groups[0]["lr"] = 0.1 / (i + 1)
        model[1].p = 0.1 + i / 100
        loss = F.cross_entropy(model(x[i : i + 8]), y[i : i + 8]) * (i + 1) / (0.5 + i)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        loss.item()

    assert stretches(loop) == {"an optimizer's step": 1}


def test_a_loss_that_is_read_first_costs_one_more_stretch_and_recomputes_nothing():
    model = nn.Sequential(nn.Linear(3, 4), nn.Sigmoid())
    optimizer, plans = optim.SGD(model.parameters(), 0.1), []

    def loop(i):
        loss = model(randn(5, 3)).square().mean()
        loss.item()
        loss.backward()
        plans.append(model[0].weight.grad._stretch.step)
        optimizer.step()
        optimizer.zero_grad()

    assert stretches(loop) == {"randn()": 1, "item()": 1, "an optimizer's step": 1}
    assert "Exp()" not in str(plans[-1].children.popitem()[1].plan.graph)


def test_users_gradient_code_runs_every_time_within_one_stretch():
    calls, model, x = [], nn.Linear(2, 2), randn(3, 2)
    optimizer = optim.SGD(model.parameters(), 0.1)

    class Rounding(autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, grad: calls.append("rule") or grad)

    def loop(i):
        hidden = model(x)
        hidden.register_hook(lambda grad: calls.append("hook"))
        model(Rounding.apply(hidden)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    assert stretches(loop) == {"an optimizer's step": 1}
    assert calls == ["rule", "hook"] * 20


def test_a_new_model_of_the_same_shape_builds_nothing(monkeypatch):
    treadle.set_hot_threshold(0)
    built, build = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda *args: built.append(build(*args)))
    counts = []
    for seed in range(3):
        treadle.manual_seed(seed)
        model = nn.Linear(7, 11)
        step = training_step(model, optim.Adam(model.parameters(), 0.1 / (seed + 1)))
        for _ in range(3):
            step(treadle.ones(2, 7), treadle.ones(2, 11))
        counts.append(len(built))
    assert counts[0] == counts[2] > 0


def test_a_known_index_is_checked_at_its_line():
    table = nn.Embedding(3, 2)
    stretches(lambda i: table(tensor([i % 3])).sum().item())
    with pytest.raises(IndexError, match="index 3 "):
        table(tensor([3]))


@pytest.mark.parametrize("threshold", [0, INTERPRETED])
def test_a_late_error_leaves_tensors_as_if_the_program_had_stopped(threshold):
    treadle.set_hot_threshold(threshold)
    w, before, after = nn.Parameter(tensor([0.0])), treadle.zeros(1), treadle.zeros(1)

    def program():
        first = w * 2
        before.add_(first.detach() * 0 + 1)
        picked = treadle.ones(2)[w.long()]
        after.add_(picked)
        (picked * w).sum().backward()
        return first, picked

    for _ in range(4):
        w.grad = None
        program()[1].item()
    w.data.fill_(5)
    w.grad = None
    first, picked = program()
    with pytest.raises(IndexError, match="index 5 ") as caught:
        picked.item()
    assert f"{__file__}:{program.__code__.co_firstlineno + 3}," in caught.value.__notes__[-1]
    assert (first.item(), before.item(), after.item(), w.grad) == (10, 5, 4, None)
    with pytest.raises(IndexError, match="index 5 "):
        picked + 1


def test_memory_that_numpy_can_reach():
    def program():
        array, w = np.zeros((2, 2), np.float32), nn.Parameter(treadle.ones(2, 2))
        shared, own = treadle.from_numpy(array), treadle.zeros(2, 2)
        for i in range(6):
            first = w * shared
            array += 1
            second = w * shared
            view = own.numpy()
            own.copy_(second.detach())
            yield view.copy(), first, second
            shared[i % 2] = (w * 3)[0].detach()
            yield array.copy()

    agrees(program)


def test_memory_is_private_again_when_the_view_has_died():
    model = nn.Linear(2, 2)
    step = training_step(model, optim.SGD(model.parameters(), 0.1))
    x = treadle.from_numpy(np.ones((600_000, 2), np.float32))[:1].clone()

    def loop(i):
        model.weight.detach().numpy().sum()
        step(x, x)
        assert not model.weight._storage.is_exposed

    assert stretches(loop) == {"an optimizer's step": 1}


def hot_result():
    treadle.set_hot_threshold(0)
    w = nn.Parameter(tensor([3.0]))
    (w.detach() * w).item()
    result = w.detach() * w
    assert is_pending(result)
    return result


def test_threads_and_pickles_see_finished_values():
    seen, result = [], hot_result()
    thread = threading.Thread(target=lambda: seen.append((result + 1).item()))
    thread.start()
    thread.join()
    assert seen == [10] and pickle.loads(pickle.dumps(hot_result())).item() == 9


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_sees_finished_values():
    result = hot_result()
    if not (child := os.fork()):
        os._exit(int(is_pending(result) or result.item() != 9))
    assert os.waitpid(child, 0)[1] == 0


def test_a_seeded_run_repeats_bit_for_bit_with_a_cold_or_warm_cache(tmp_path):
    script = """if True:
        import treadle
        from treadle import nn
        treadle.set_hot_threshold(10)
        for _ in range(2):
            treadle.manual_seed(0)
            model = nn.Sequential(nn.Linear(9, 40), nn.GELU(), nn.Dropout())
            optimizer = treadle.optim.Adam(model.parameters())
            with treadle.Flushes() as flushes:
                for step in range(30):
                    optimizer.zero_grad()
                    (model(treadle.randn(7, 9)).square().mean() / (step + 1)).backward()
                    optimizer.step()
            assert any(tally.native for tally in flushes.tallies.values())
            print(model[0].weight.detach().numpy().tobytes().hex())
    """
    environment = {**os.environ, "TREADLE_CACHE_DIR": str(tmp_path)}
    runs = [subprocess.check_output([sys.executable, "-c", script], env=environment) for _ in "ab"]
    lines = b"".join(runs).split()
    assert len(lines) == 4 and len(set(lines)) == 1


@pytest.mark.parametrize("prepare", [lambda step: step, treadle.compile])
def test_a_dropped_model_is_freed_at_once(prepare):
    treadle.set_hot_threshold(0)
    model, x = nn.Linear(2, 2), treadle.ones(3, 2)
    step = prepare(training_step(model, optim.Adam(model.parameters())))
    for _ in range(4):
        step(x, x)
    gc.collect()
    dropped = [weakref.ref(x) for x in (model.weight, model.weight._data, model.weight.grad._data)]
    gc.disable()
    try:
        del model, step
        assert [reference() is None for reference in dropped] == [True] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("grad_enabled", [False, True])
def test_a_loop_that_never_reads_is_cut_into_equal_stretches(grad_enabled):
    model, total = nn.Linear(2, 2), treadle.zeros(())
    with treadle.set_grad_enabled(grad_enabled), treadle.Flushes() as flushes:
        for _ in range(1500):
            total += model(treadle.ones(2)).sum().detach()
    ((_, cause),) = flushes.tallies
    assert cause == "a loop that came round" and len(total._stretch.references) < 1000
    assert total.item() == pytest.approx(1500 * model(treadle.ones(2)).sum().item(), rel=1e-4)


def test_flushes_are_listed_by_line():
    w = nn.Parameter(treadle.ones(2))
    with treadle.Flushes() as flushes:
        for _ in range(3):
            (w * 2).sum().item()
    line = sys._getframe().f_lineno - 1
    summary, _, row = str(flushes).splitlines()
    assert summary.startswith("3 stretches ended at 1 place")
    assert row.endswith(f"test_deferral.py:{line} to test_deferral.py:{line}: item()")


@pytest.mark.parametrize("heights", [[4], [3, 4, 5, 6]])
def test_a_loop_with_a_random_branch_is_deferred_in_pieces(heights):
    def program():
        rng, cell = np.random.default_rng(0), nn.Linear(3, 3)
        with treadle.Flushes() as flushes:
            for _ in range(80):
                state = randn(int(rng.choice(heights)), 3)
                for is_forced in rng.random(12) < 0.5:
                    state = cell(state.tanh() if is_forced else state.sin())
                cell.zero_grad()
                state.sum().backward()
                yield state, cell.weight.grad
        deferred.append(sum(x.deferred for x in flushes.tallies.values()))

    deferred = []
    agrees(program, INTERPRETED)
    assert deferred[1] > 300


@pytest.mark.parametrize(("pieces", "ends_in_pieces"), [(math.inf, True), (150, False)])
def test_a_loop_of_varying_length_runs_in_pieces_until_programs_for_its_lengths_pay(
    pieces, ends_in_pieces, monkeypatch
):
    monkeypatch.setattr(cuts, "PIECES_BEFORE_JOINING", pieces)

    def program():
        cell, embedding = nn.LSTMCell(3, 2).double(), nn.Embedding(5, 3).double()
        for length in np.random.default_rng(0).integers(1, 30, 60).tolist():
            with treadle.Flushes() as flushes:
                state, total, inputs = None, 0, embedding(randint(5, (length, 2)))
                for i in range(length):
                    state = cell(inputs[i], state)
                    total = total + state[0].sum()
                cell.zero_grad()
                total.backward()
            yield total, cell.weight_hh.grad, embedding.weight.grad
            deferred.append(sum(x.deferred for x in flushes.tallies.values()))

    deferred = []
    agrees(program, INTERPRETED)
    assert (sum(deferred[-10:]) > 50) == ends_in_pieces
