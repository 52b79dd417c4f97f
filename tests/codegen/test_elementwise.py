"""Generated code for each elementwise primitive, against the primitive's NumPy evaluation."""

import ctypes
import inspect
import itertools

import llvmlite.binding as llvm
import mpmath
import numpy as np
import pytest
from llvmlite import ir

from treadle.compiler.codegen.builder import TextBuilder
from treadle.compiler.codegen.elementwise import emit
from treadle.compiler.codegen.values import BOOL, Value, constant, llvm_type
from treadle.core.dtypes import BY_NUMPY
from treadle.core.primitives import elementwise as primitives

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

LANES = (1, 2, 4, 8, 16)
DTYPES = list(BY_NUMPY)
FLOATS = [dtype for dtype in DTYPES if dtype.kind == "f"]

# The kinds of dtype that each primitive accepts.
EXACT = {
    "fiub": "Abs Add Multiply Maximum Minimum Less LessEqual Equal Where",
    "fiu": "Negate Subtract Fmod",
    "f": "Divide Floor Round Sqrt",
    "iu": "FloorDivide ShiftLeft ShiftRight",
    "iub": "Not And Or Xor",
}
EXACT_CASES = [
    (name, dtype)
    for kinds, names in EXACT.items()
    for name in names.split()
    for dtype in DTYPES
    if dtype.kind in kinds
]
# The largest error allowed, in units of the last place, and the function in mpmath.
APPROXIMATE = {
    "Exp": (2.5, mpmath.exp),
    "Expm1": (2, mpmath.expm1),
    "Log": (2, mpmath.log),
    "Log1p": (2, mpmath.log1p),
    "Power": (2, mpmath.power),
    "Tanh": (4, mpmath.tanh),
    "Erf": (4, mpmath.erf),
    "Sin": (2.5, mpmath.sin),
    "Cos": (2.5, mpmath.cos),
    "Atan2": (2.5, mpmath.atan2),
}


def add_kernel(module, formula, dtypes, lanes):
    """Defines `lanes<n>(count, result, *operands)`, which maps `formula` over arrays."""
    index_type = ir.IntType(64)
    signature = ir.FunctionType(
        ir.VoidType(), [index_type] + [ir.PointerType()] * (len(dtypes) + 1)
    )
    function = ir.Function(module, signature, f"lanes{lanes}")
    count, result, *operands = function.args
    entry, loop, done = (function.append_basic_block() for _ in range(3))
    builder = TextBuilder(entry)
    builder.branch(loop)
    builder.position_at_end(loop)
    index = builder.phi(index_type)

    def stored(dtype):
        return np.dtype(np.uint8) if dtype == BOOL else dtype

    def address(array, dtype):
        return builder.gep(array, [index], source_etype=llvm_type(stored(dtype)))

    def load(array, dtype):
        loaded = builder.load(address(array, dtype), typ=llvm_type(stored(dtype), lanes), align=1)
        return Value(builder, loaded, stored(dtype), lanes).astype(dtype)

    value = formula(*map(load, operands, dtypes))
    builder.store(value.astype(stored(value.dtype)).llvm, address(result, value.dtype), align=1)
    following = builder.add(index, index_type(lanes))
    index.add_incoming(index_type(0), entry)
    index.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, count), loop, done)
    ir.IRBuilder(done).ret_void()
    return value.dtype


def parse(module):
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    return parsed


def run(formula, *arrays):
    """`formula` of the arrays, a row for each number of lanes."""
    module = ir.Module()
    for lanes in LANES:
        dtype = add_kernel(module, formula, [array.dtype for array in arrays], lanes)
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), jit=True
    )
    size = len(arrays[0])
    padded = [np.resize(array, size + max(LANES)) for array in arrays]
    results = np.empty((len(LANES), size + max(LANES)), dtype)
    with llvm.create_mcjit_compiler(parse(module), machine) as engine:
        engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (len(arrays) + 1))
        for lanes, result in zip(LANES, results):
            kernel = signature(engine.get_function_address(f"lanes{lanes}"))
            kernel(size, *(array.ctypes.data for array in (result, *padded)))
    return results[:, :size]


def formula_of(primitive):
    return lambda *operands: emit(primitive, operands)


def evaluate(primitive, *arrays):
    with np.errstate(all="ignore"):
        return primitive.evaluate(*arrays)


def edges(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if dtype.kind != "f":
        info = np.iinfo(dtype)
        sizes = [0, 1, 2, 3, 7, info.bits - 1, info.bits, info.bits + 1, info.max]
        return np.array([*sizes, *(-size for size in sizes), info.min]).astype(dtype)
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.smallest_normal, info.eps, 0.5, 1, 1.5, 2, 2.5, 3]
    sizes += [np.pi / 2, np.pi, 200, 2**31, 2**63, info.max, np.inf, np.nan]
    return np.array(sizes + [-size for size in sizes], dtype)


def random_values(dtype, rng, count):
    """Every bit pattern is possible; floats are also drawn at the sizes that programs meet."""
    if dtype == BOOL:
        return rng.random(count) < 0.5
    values = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype).copy()
    if dtype.kind == "f":
        values[np.isnan(values)] = np.nan  # C libraries disagree on signalling NaNs.
        scales = rng.choice([0.01, 1, 1, 4, 50, 400, 1e5], count)
        values = np.where(rng.random(count) < 0.25, values, rng.normal(0, scales).astype(dtype))
    return values


def operand_dtypes(primitive, dtype):
    if isinstance(primitive, primitives.Where):
        return [BOOL, dtype, dtype]
    return [dtype] * (primitive.ufunc.nin if hasattr(primitive, "ufunc") else 1)


def samples(primitive, dtype, count=2000):
    """Every combination of edge cases, then random operands."""
    rng = np.random.default_rng(0)
    dtypes = operand_dtypes(primitive, dtype)
    grids = np.meshgrid(*map(edges, dtypes))
    return [np.append(grid, random_values(grid.dtype, rng, count)) for grid in grids]


def assert_identical(results, expected, signed_zeros=True):
    for result in results:
        np.testing.assert_array_equal(result, expected, strict=True)
        if signed_zeros:
            zeros = expected == 0
            np.testing.assert_array_equal(np.signbit(result[zeros]), np.signbit(expected[zeros]))


def assert_accurate(name, *arrays):
    primitive = getattr(primitives, name)()
    allowed, reference = APPROXIMATE[name]
    results = run(formula_of(primitive), *arrays)
    assert_identical(results, results[0])

    expected = evaluate(primitive, *arrays)
    special = ~np.isfinite(expected) | (expected == 0)
    for array in arrays:
        special |= ~np.isfinite(array)
    assert_identical(results[:, special], expected[special])

    info = np.finfo(expected.dtype)
    for result, *operands in np.stack([results[0], *arrays], axis=1)[~special].tolist():
        if 0 in operands and name == "Atan2":  # mpmath has no signed zero.
            assert result == evaluate(primitive, *np.array(operands, expected.dtype))
            continue
        with mpmath.workprec(100):
            exact = reference(*operands)
            ulp = mpmath.ldexp(1, max(mpmath.frexp(exact)[1] - 1, info.minexp) - info.nmant)
            assert abs(result - exact) / ulp <= allowed, operands


def test_every_primitive_has_a_case():
    kinds = {kind for _, kind in inspect.getmembers(primitives, inspect.isclass)}
    families = {base for kind in kinds for base in kind.__bases__}
    leaves = {x.__name__ for x in kinds - families if issubclass(x, primitives.Elementwise)}
    assert leaves == {"Cast", *APPROXIMATE, *(name for name, _ in EXACT_CASES)}


@pytest.mark.parametrize(("name", "dtype"), EXACT_CASES, ids=str)
def test_exact_primitives(name, dtype):
    primitive = getattr(primitives, name)()
    arrays = samples(primitive, dtype)
    # Which of two zeros NumPy calls the larger depends on the machine.
    signed_zeros = not isinstance(primitive, primitives.Extremum)
    results = run(formula_of(primitive), *arrays)
    assert_identical(results, evaluate(primitive, *arrays), signed_zeros)


@pytest.mark.parametrize(("source", "target"), list(itertools.product(DTYPES, DTYPES)), ids=str)
def test_casts(source, target):
    primitive = primitives.Cast(target)
    [x] = samples(primitive, source)
    expected = evaluate(primitive, x)
    if source.kind == "f" and target.kind in "iu":
        # Out of range, NumPy's result depends on the machine, and ours does not.
        lowest = np.iinfo(np.promote_types(target, np.int32)).min
        expected[~(abs(x) < -float(lowest))] = np.array(lowest).astype(target)
    assert_identical(run(formula_of(primitive), x), expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", APPROXIMATE)
def test_elementary_functions(name, dtype):
    assert_accurate(name, *samples(getattr(primitives, name)(), dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ["Exp", "Expm1"])
def test_exponentials_at_overflow_and_underflow(name, dtype):
    info = np.finfo(dtype)
    limits = np.log([info.max, info.smallest_normal, info.smallest_subnormal])
    assert_accurate(name, np.add.outer(limits, np.linspace(-1, 1, 100)).astype(dtype).ravel())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ["Sin", "Cos"])
def test_angles_next_to_multiples_of_a_quarter_turn(name, dtype):
    turns = np.unique(np.geomspace(1, 1e15, 500).round())
    # The float of each size that comes closest to such a multiple.
    hardest = 16367173 * 2.0**72 if dtype == np.float32 else 6381956970095103 * 2.0**797
    assert_accurate(name, np.append(turns * np.pi / 2, hardest).astype(dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_powers_with_large_exponents(dtype):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.6, 1.6, 1000).astype(dtype)
    y = rng.uniform(-1, 1, 1000) * np.log(np.finfo(dtype).max) / np.log(x)
    assert_accurate("Power", x, y.astype(dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ["Tanh", "Erf"])
def test_saturating_functions_reach_one_and_never_pass_it(name, dtype):
    x = np.linspace(-25, 25, 100_001, dtype=dtype)
    sizes = abs(run(formula_of(getattr(primitives, name)()), x))
    assert (sizes <= 1).all()
    assert (sizes[:, abs(x) > 20] == 1).all()


@pytest.mark.parametrize("number", [0.0, np.nan])
@pytest.mark.parametrize("primitive", [primitives.Maximum(), primitives.Minimum()], ids=repr)
def test_extremum_with_a_constant_keeps_nan(primitive, number):
    x = edges(np.dtype(np.float32))
    results = run(lambda value: emit(primitive, [value, value.like(number)]), x)
    assert_identical(results, evaluate(primitive, x, np.float32(number)), signed_zeros=False)


@pytest.mark.parametrize("number", [1 / 7, -0.0, 1e-45, 1e300, -np.inf, np.nan])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_constants_keep_every_bit(number, dtype):
    expected = evaluate(primitives.Cast(dtype), np.array([number]))
    assert_identical(run(lambda x: constant(x.builder, number, dtype, x.lanes), expected), expected)


def test_splat_fills_every_lane():
    def seven(x):
        return (constant(x.builder, 3, x.dtype) + 4).splat(x.lanes)

    assert_identical(run(seven, np.zeros(16, np.int16)), np.full(16, 7, np.int16))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("triple", "cpu", "lanes", "call"),
    [
        ("x86_64-linux-gnu", "haswell", 8, "\tcall"),
        ("x86_64-linux-gnu", "skylake-avx512", 16, "\tcall"),
        ("aarch64-linux-gnu", "generic", 4, "\tbl\t"),
        ("nvptx64-nvidia-cuda", "sm_80", 1, "\tcall"),
    ],
)
def test_no_target_calls_a_maths_library(triple, cpu, lanes, call, dtype):
    def everything(x, y):
        for name in [*APPROXIMATE, *EXACT["f"].split(), "Fmod"]:
            primitive = getattr(primitives, name)()
            x = emit(primitive, [x, y][: len(operand_dtypes(primitive, dtype))])
        return x

    module = ir.Module()
    module.triple = triple
    add_kernel(module, everything, [dtype, dtype], lanes)
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu)
    assembly = machine.emit_assembly(parse(module))
    assert "sqrt" in assembly
    assert call not in assembly


@pytest.mark.skipif(not llvm.get_process_triple().startswith("x86_64"), reason="needs x86-64")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_processor_without_fused_multiply_add_is_as_accurate(dtype, monkeypatch):
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "nehalem")
    monkeypatch.setattr(llvm, "get_host_cpu_features", llvm.FeatureMap)
    for name in APPROXIMATE:
        test_elementary_functions(name, dtype)
    test_exact_primitives("Fmod", dtype)
    test_angles_next_to_multiples_of_a_quarter_turn("Sin", dtype)
    test_powers_with_large_exponents(dtype)
