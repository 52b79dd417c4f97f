"""Exported code gives treadle's results on each kind of processor."""

import platform

import numpy as np
import pytest
from llvmlite import binding as llvm

import treadle
from tests.deploy import machines
from tests.deploy.machines import Call
from tests.deploy.networks import NETWORKS, training_step
from treadle.compiler.cpu.target import runnable_targets
from treadle.deploy import export

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="links ELF objects")

X86 = "x86_64-linux-gnu"
AARCH64, WASM = "aarch64-linux-gnu", "wasm32-unknown-unknown"
CORTEX_M4, CORTEX_M0 = ("thumbv7em-none-eabihf", "cortex-m4"), ("thumbv6m-none-eabi", "cortex-m0")
LEVELS = {"x86-64": "baseline", "x86-64-v3": "avx2", "x86-64-v4": "avx512"}


def on(*targets):
    return pytest.mark.parametrize("target", targets, ids=str)


@pytest.fixture(autouse=True)
def skip_what_this_processor_lacks(request):
    target = getattr(request.node, "callspec", None) and request.node.callspec.params.get("target")
    if isinstance(target, tuple) and LEVELS.get(target[1], "") not in ("", *runnable_targets()):
        pytest.skip(f"this processor does not run {target[1]}")


def expected_call(name, function, args):
    with treadle.no_grad():
        results = function(*args)
    results = results if isinstance(results, tuple) else (results,)
    return Call(name, [x.numpy() for x in args], [x.numpy() for x in results], len(args[0]))


def check(folder, calls, target, **tolerances):
    for call, result in zip(calls, machines.run(folder, calls, target)):
        assert result.status == 0
        for number, (found, expected) in enumerate(zip(result.outputs, call.outputs)):
            where = f"output {number} of {call.name} on {call.rows} rows"
            np.testing.assert_allclose(found, expected, **tolerances, err_msg=where)


@on(None, AARCH64, CORTEX_M4, WASM)
def test_five_networks_in_one_program(tmp_path, target):
    check_networks(tmp_path, NETWORKS, target)


@on(*((X86, level) for level in LEVELS), CORTEX_M0)
def test_each_vector_width_and_no_fpu(tmp_path, target):
    check_networks(tmp_path, NETWORKS[:2], target)


def check_networks(tmp_path, networks, target):
    treadle.manual_seed(0)
    calls = []
    for network in networks:
        model, arguments = network()
        export(model, arguments(3), tmp_path / network.__name__, target)
        model.eval()
        calls += [expected_call(network.__name__, model, arguments(n)) for n in (1, 3, 16, 39)]
    check(tmp_path, calls, target, rtol=1e-5, atol=2e-6)


@on(None, AARCH64, CORTEX_M4, WASM)
def test_a_training_step_goes_on_learning(tmp_path, target):
    treadle.manual_seed(0)
    step, batch = training_step()
    batches = [batch() for _ in range(6)]
    export(step, batches[0], tmp_path / "step", target)
    calls = [
        Call("step", [x.numpy(), y.numpy()], [step(x, y).detach().numpy()], 8) for x, y in batches
    ]
    check(tmp_path, calls, target, rtol=1e-5)


def elementary(x):
    """No two results have one shape, so that no two functions share a kernel."""
    unary = "floor", "round", "ceil", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin"
    functions = [getattr(treadle, name) for name in (*unary, "cos")]
    functions += [lambda x: x.fmod(0.37), lambda x: x.abs() ** (x / 64), treadle.atan]
    return tuple(function(x[i:]) for i, function in enumerate(functions))


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ((X86, "x86-64"), treadle.float32),
        ((WASM, "mvp"), treadle.float64),
        (CORTEX_M4, treadle.float32),
        (CORTEX_M4, treadle.float64),
        (CORTEX_M0, treadle.float32),
    ],
    ids=str,
)
def test_functions_that_the_processor_has_no_instruction_for(tmp_path, target, dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype.numpy)
    special = [0, 0.5, 1.5, 2.5, 2**23 - 0.5, np.inf, np.nan, limits.max, limits.tiny / 8]
    sizes = np.concatenate([10 ** rng.uniform(-3, 3, 150), 10 ** rng.uniform(3, 30, 40), special])
    x = treadle.tensor(np.concatenate([sizes, -sizes]), dtype=dtype)
    export(elementary, x, tmp_path / "functions", target)
    call = expected_call("functions", elementary, [x])
    check(tmp_path, [call], target, rtol=6 * limits.eps, atol=limits.tiny)


@on(
    ("x86_64-pc-windows-msvc", "x86-64-v2"),
    "arm64-apple-macos",
    ("thumbv7em-none-eabi", "cortex-m7"),
    "thumbv8m.main-none-eabihf",
)
def test_other_systems_get_their_own_kind_of_object(tmp_path, target):
    model, arguments = NETWORKS[0]()
    export(model, arguments(1), tmp_path / "dense", target)
    triple = target if isinstance(target, str) else target[0]
    magic = {"COFF": b"\x64\x86", "MachO": b"\xcf\xfa\xed\xfe", "ELF": b"\x7fELF"}
    content = (tmp_path / "dense.o").read_bytes()
    assert content.startswith(magic[llvm.get_object_format(triple)]) and b"dense_run" in content
