"""What `export` takes, what it refuses, and what the header promises."""

import ctypes
import platform
import re
from pathlib import Path

import numpy as np
import pytest

import treadle
from tests.deploy import machines, networks
from tests.deploy.machines import STRICT, Call, header_of, shell
from treadle import nn, optim
from treadle.deploy import export
from treadle.nn import functional as F

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="links ELF objects")

BAD_ROWS, BAD_VALUE = 1, 2


@pytest.fixture(autouse=True)
def seed():
    treadle.manual_seed(0)


def call_of(name, function, *args):
    expected = function(*(x.clone() for x in args)).detach().numpy()
    return Call(name, [x.numpy() for x in args], [expected], len(args[0]))


def assert_agrees(result, call):
    assert result.status == 0
    np.testing.assert_allclose(result.outputs[0], call.outputs[0], rtol=1e-5, atol=1e-6)


def edits_a_copy(x):
    y = x.clone()
    y[:, 1] = x[:, 0] * 2
    return y


ROWWISE = {
    "transposed": lambda x: x.t().cumsum(0).t(),
    "merged": lambda x: x.reshape(-1, 2).softmax(1).reshape(len(x), 6),
    "time_major": lambda x: x.t().reshape(-1, 1).exp().reshape(6, -1).t(),
    "zeros": lambda x: treadle.cat([x.new_zeros(len(x), 2), x], 1),
    "sorted": lambda x: x.sort(1).values,
    "gathered": lambda x: x.gather(1, x.argmax(1, keepdim=True)),
    "one_hot": lambda x: F.one_hot(x.argmax(1), 6),
    "outer": lambda x: (x[:, :, None] @ x[:, None, :]).diagonal(0, 1, 2),
    "positive": lambda x: x.sum(1) > 0,
    "squeezed": lambda x: x[:, :1].squeeze(),
    "listed": lambda x: x[:, [0, 2]] * treadle.tensor([2.0, 3.0]),
    "by_arange": lambda x: x[treadle.arange(len(x)), x.argmax(1)],
    "edited": edits_a_copy,
    "in_place": lambda x: x.mul_(2) + 1,
}

MIXING = {
    "mean": lambda x: x - x.mean(0),
    "count": lambda x: x / len(x),
    "flipped": lambda x: x.flip(0),
    "rolled": lambda x: x.roll(1, 0),
    "running": lambda x: x.cumsum(0),
    "similar": lambda x: x @ x.t() @ x,
    "position": lambda x: x + treadle.arange(len(x))[:, None],
    "limit": lambda x: x[:5000] * 2,
    "scrambled": lambda x: x.reshape(6, -1).t() + x,
    "scrambled_back": lambda x: x.t().reshape(-1, 6),
    "picked": lambda x: x[(x[:, 0] > 0).long()],
    "doubled": lambda x: treadle.cat([x, x]),
    "first": lambda x: x - x[0],
    "branch": lambda x: x * 2 if len(x) == 1 else x * 3,
    "loop": lambda x: treadle.stack([row * 2 for row in x]),
    "temporary": lambda x: treadle.tensor([1.0] * 6).add_(x.sum(0)),
    "columns": lambda x: x.t(),
    "sorted_rows": lambda x: x.sort(0).values,
}


def test_functions_that_treat_each_row_alone_take_any_number(tmp_path):
    calls = []
    for name, function in ROWWISE.items():
        export(function, treadle.randn(2, 6), tmp_path / name)
        assert "must be exactly" not in header_of(tmp_path, name), name
        calls += [call_of(name, function, treadle.randn(rows, 6)) for rows in (1, 23)]
    for call, result in zip(calls, machines.run(tmp_path, calls)):
        assert_agrees(result, call)


def test_autocast_inside_a_function(tmp_path):
    weight = treadle.randint(-40, 40, (6, 6)).float()

    @treadle.autocast("cpu")
    def layer(x):
        return (x @ weight).relu().float()

    export(layer, treadle.ones(2, 6), tmp_path / "layer")
    call = call_of("layer", layer, treadle.randint(-999, 999, (23, 6)).float())
    assert_agrees(*machines.run(tmp_path, [call]), call)


def test_functions_that_mix_rows_take_only_the_examples(tmp_path):
    calls = []
    for name, function in MIXING.items():
        export(function, treadle.randn(6, 6), tmp_path / name)
        assert f"#define {name.upper()}_ROWS 6" in header_of(tmp_path, name)
        assert "_state" not in header_of(tmp_path, name)
        calls.append(call_of(name, function, treadle.randn(6, 6)))
    results = machines.run(tmp_path, [*calls, *(call._replace(rows=5) for call in calls)])
    for call, result, refused in zip(calls, results, results[len(calls) :]):
        assert_agrees(result, call)
        assert refused.status == BAD_ROWS
        assert set(refused.outputs[0].tobytes()) == {machines.FILL}


def test_an_argument_without_rows_is_seen_by_every_row(tmp_path):
    def scaled(x, scale, unused):
        return x * scale

    others = treadle.randn(5), treadle.tensor(1)
    export(scaled, (treadle.randn(2, 5), *others), tmp_path / "scaled")
    calls = [call_of("scaled", scaled, treadle.randn(rows, 5), *others) for rows in (0, 22)]
    for call, result in zip(calls, machines.run(tmp_path, calls)):
        assert_agrees(result, call)


@pytest.mark.parametrize("index", [50, -1, 2**40])
def test_a_bad_index_is_an_error_code(tmp_path, index):
    model, arguments = networks.sparse()
    export(model, arguments(2), tmp_path / "sparse")
    good = call_of("sparse", model, *arguments(21))
    bad = []
    for row in (0, 17, 20):  # One in each size of block.
        features = good.inputs[0].copy()
        features[row, 3] = index
        bad.append(good._replace(inputs=[features, good.inputs[1]]))
    *failed, passed = machines.run(tmp_path, [*bad, good])
    assert [result.status for result in failed] == [BAD_VALUE] * 3
    assert_agrees(passed, good)


def test_a_step_keeps_its_state_in_the_callers_struct(tmp_path):
    model = nn.Linear(3, 2, bias=False)
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    @treadle.compile
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    x, y, before = treadle.randn(4, 3), treadle.tensor([0, 1, 1, 0]), model.weight.clone()
    export(step, (x, y), tmp_path / "step")
    assert model.weight.equal(before) and model.weight.grad is None and not optimizer.state
    assert 'float tensor_model_weight[6]; /* "model.weight", [2, 3] */' in header_of(
        tmp_path, "step"
    )
    first, second = call_of("step", step, x, y), call_of("step", step, x, y)
    bad = first._replace(inputs=[x.numpy(), y.numpy() + 1])
    results = machines.run(tmp_path, [first, bad, second])
    assert results[1].status == BAD_VALUE and results[1].state == results[0].state
    assert_agrees(results[2], second)

    export(step, (x, y), tmp_path / "step")  # Now with momentum, and with gradients left over.
    later = [call_of("step", step, x, y) for _ in range(2)]
    assert_agrees(machines.run(tmp_path, later)[1], later[1])


def test_threads_share_one_model(tmp_path):
    model, arguments = networks.transformer()
    export(model, arguments(2), tmp_path / "net")
    Path(tmp_path, "threads.c").write_text("""
        #include <pthread.h>
        #include "net.h"
        enum { THREADS = 4, ROWS = 5 };
        typedef struct { int64_t *in; float *out; char scratch[NET_SCRATCH_BYTES]; } job;
        static job jobs[THREADS];
        static void *work(void *given) {
            job *own = given;
            for (int i = 0; i < 300; i++) net_run(own->in, own->out, ROWS, own->scratch);
            return 0;
        }
        void run_threads(int64_t *in, float *out) {
            pthread_t threads[THREADS];
            for (int i = 0; i < THREADS; i++) {
                jobs[i].in = in + i * ROWS * NET_IN_TOKENS_ROW_SIZE;
                jobs[i].out = out + i * ROWS * NET_OUT_ROW_SIZE;
                pthread_create(&threads[i], 0, work, &jobs[i]);
            }
            for (int i = 0; i < THREADS; i++) pthread_join(threads[i], 0);
        }""")
    machines.needs("gcc", "nm")
    shell(tmp_path, "gcc", *STRICT, "-shared", "-fPIC", "threads.c", "net.o", "-o", "net.so")
    _, (tokens,), (expected,), _ = call_of("net", model.eval(), *arguments(20))
    found = np.zeros_like(expected)
    ctypes.CDLL(str(tmp_path / "net.so")).run_threads(tokens.ctypes, found.ctypes)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    # Nothing is writable, nothing is needed from a library, and one symbol can be seen.
    symbols = [line.split()[-2:] for line in shell(tmp_path, "nm", "net.o").splitlines()]
    assert [symbol for symbol in symbols if symbol[0] not in "tr"] == [["T", "net_run"]]


def test_weights_whose_rows_are_padded_to_whole_vectors(tmp_path):
    model = nn.Sequential(nn.Linear(9, 61), nn.Tanh(), nn.Linear(61, 47))
    export(model, treadle.randn(2, 9), tmp_path / "padded")
    calls = [call_of("padded", model, treadle.randn(rows, 9)) for rows in (1, 21)]
    for call, result in zip(calls, machines.run(tmp_path, calls)):
        assert_agrees(result, call)


def test_weights_are_stored_once(tmp_path):
    model = nn.Sequential(nn.Linear(300, 256), nn.ReLU(), nn.Linear(256, 300))
    export(model, treadle.zeros(1, 300), tmp_path / "wide")
    assert (tmp_path / "wide.o").stat().st_size < 1.1 * 4 * sum(
        x.numel() for x in model.parameters()
    )


@pytest.mark.parametrize(
    ("file", "prefix"),
    [("2 nets*.v1", "model_2_nets_v1"), ("模型", "u6a21u578b"), ("int", "int"), ("%", "model")],
)
def test_names_become_identifiers_and_stay_text(tmp_path, file, prefix):
    names = ["*/ #error\n", "a b", "a-b", "A_B", "??/", "/*", "errno", "", "back\\"]
    export(lambda x: dict.fromkeys(names, x + 1), treadle.zeros(1, 2), tmp_path / file)
    text = header_of(tmp_path, file)
    assert f"int {prefix}_run(" in text and '"a-b"' in text
    assert len(set(re.findall(r"float \*(out\w*)", text))) == len(names)
    machines.needs("gcc", "g++")
    shell(tmp_path, "gcc", *STRICT, "-fsyntax-only", "-xc", f"{file}.h")
    shell(tmp_path, "g++", *STRICT[1:], "-fsyntax-only", "-xc++", f"{file}.h")


def test_a_module_is_left_as_it_was(tmp_path):
    model, arguments = networks.convolutional()
    x, state = arguments(1), treadle.get_rng_state()
    export(model, x, tmp_path / "net.o")
    assert model.training and treadle.get_rng_state().equal(state)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.h", "net.o"]
    assert "must be exactly" not in header_of(tmp_path, "net")


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = treadle.zeros(3)

    def forward(self, x):
        self.total = self.total + x.sum(0)
        return self.total


def scheduled_step():
    weight = nn.Parameter(treadle.ones(3))
    optimizer = optim.SGD([weight], lr=0.1)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def step(x):
        optimizer.zero_grad()
        (weight * x).sum().backward()
        optimizer.step()
        scheduler.step()

    return step


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: lambda x: x if x.sum() > 0 else -x, RuntimeError, r"test_export.py:\d+"),
        (lambda: treadle.linalg.inv, NotImplementedError, "Solve.*runs in NumPy"),
        (lambda: lambda x: None, TypeError, "must return tensors"),
        (lambda: "model.pt", TypeError, "expected a function or a module, got str"),
        (Streaming, RuntimeError, "a second call does other work"),
        (scheduled_step, RuntimeError, "a second call does other work"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(tmp_path, make, error, message):
    (tmp_path / "net.o").write_text("an earlier export")
    with pytest.raises(error, match=message):
        export(make(), treadle.eye(3), tmp_path / "net")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["an earlier export"]


@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        ("cortex-m4", ValueError, "not a supported triple"),
        ("aarch64-linux-gnu_ilp32", ValueError, "not a supported triple"),
        ("thumbv6m-none-eabihf", ValueError, "not a supported triple"),
        (("x86_64-linux-gnu", "pentium"), ValueError, "x86-64-v3, x86-64-v4, not 'pentium'"),
        (64, TypeError, "must be a triple"),
    ],
)
def test_an_unknown_target_is_refused(tmp_path, target, error, message):
    with pytest.raises(error, match=message):
        export(treadle.relu, treadle.zeros(1, 2), tmp_path / "net", target)


def test_a_bad_path_is_refused(tmp_path):
    with pytest.raises(ValueError, match="must end with a name"):
        export(treadle.relu, treadle.zeros(1, 2), f"{tmp_path}/")
    with pytest.raises(FileNotFoundError, match="absent"):
        export(treadle.relu, treadle.zeros(1, 2), tmp_path / "absent" / "net")
