"""Each primitive's type rule against its value, and its gradient against finite differences."""

import numpy as np
import pytest

import treadle
from treadle.core import primitives as p
from treadle.core.dispatch import apply

ADD, SET = p.Combine.ADD, p.Combine.SET
ROWS = np.array([[2, -1], [0, 2], [7, 1]])  # With a repeat, and two empty slots.
BACKWARDS = p.Slice((range(2, -1, -2), range(1, 4)))
WINDOW = p.Window(1, size=2, step=1, dilation=2)

UNARY = [p.Negate, p.Abs, p.Floor, p.Round, p.Sqrt, p.Exp, p.Expm1, p.Log, p.Log1p, p.Tanh, p.Erf]
BINARY = [p.Add, p.Subtract, p.Multiply, p.Divide, p.Fmod, p.Maximum, p.Minimum, p.Power, p.Atan2]

# A primitive, then its operands: a shape stands for random floats, which are differentiated.
CASES = [
    *[(kind(), (3, 4)) for kind in [*UNARY, p.Sin, p.Cos]],
    *[(kind(), (3, 1), (2, 1, 4)) for kind in BINARY],
    (p.Cast(np.dtype("float64")), (3, 4)),
    (p.Transfer(), (3, 4)),
    (p.Where(), ROWS > 0, (3, 1), (2,)),
    (p.Reshape((2, 6)), (3, 4)),
    (p.Permute((1, 2, 0)), (2, 3, 4)),
    (p.Expand((2, 3, 4)), (3, 1)),
    (p.Diagonal(), (2, 3, 3)),
    (p.Update(p.Diagonal(), SET), (2, 3, 3), (2, 3)),
    (BACKWARDS, (3, 4)),
    (WINDOW, (2, 5)),
    (p.Update(BACKWARDS, SET), (3, 4), (2, 3)),
    (p.Update(BACKWARDS, ADD), (3, 4), (2, 3)),
    (p.Update(WINDOW, ADD), (2, 5), (2, 3, 2)),
    (p.Concatenate(1), (2, 1), (2, 0), (2, 3)),
    *[(p.Reduce(how, (0, 2)), (2, 3, 4)) for how in (ADD, p.Combine.MAX, p.Combine.MIN)],
    (p.Scan(ADD, 0), (3, 4)),
    (p.Contract((0, 1, 2), (2, 0, 3), (3, 0, 1)), (2, 3, 4), (4, 2, 5)),
    (p.Contract((0,), (1,), (1, 0)), (2,), (3,)),
    (p.Solve(), (2, 3, 3), (2, 3, 2)),
    (p.Gather(), (3, 4), ROWS),
    (p.Gather(1), (3, 3, 2), ROWS),
    (p.Scatter(ADD), (3, 4), ROWS, (3, 2, 4)),
    (p.Scatter(ADD, 1), (3, 3), ROWS, (3, 2)),
    (p.Scatter(SET, 1), (3, 3, 2), ROWS, (3, 2, 2)),
]

WITHOUT_GRADIENT = {
    *(p.Less, p.LessEqual, p.Equal, p.Not, p.And, p.Or, p.Xor, p.ShiftLeft, p.ShiftRight),
    *(p.FloorDivide, p.ArgSort, p.Constant, p.Iota, p.Require, p.Factorize, p.SizeOf),
}
FAMILIES = {p.Placed, p.Primitive, p.Elementwise, p.Comparison, p.View}

cases = pytest.mark.parametrize("case", CASES, ids=lambda case: repr(case[0]))


def arrays_for(operands):
    rng = np.random.default_rng(0)
    return [rng.uniform(0.2, 2.5, x) if isinstance(x, tuple) else x for x in operands]


def test_every_primitive_has_a_case():
    exported = [getattr(p, name) for name in p.__all__]
    kinds = {x for x in exported if isinstance(x, type) and issubclass(x, p.Primitive)}
    assert kinds - FAMILIES - WITHOUT_GRADIENT == {type(case[0]) for case in CASES}


@cases
def test_type_rule(case):
    primitive, *operands = case
    arrays = arrays_for(operands)
    result = primitive.evaluate(*arrays)
    inferred = primitive.infer(*(p.TensorType(x.shape, x.dtype) for x in arrays))
    assert inferred == (result.shape, result.dtype)
    assert np.shares_memory(result, arrays[0]) == isinstance(primitive, p.View)
    assert isinstance(primitive, p.View) or result.flags.c_contiguous


@cases
def test_first_and_second_derivatives(case):
    primitive, *operands = case
    arrays = arrays_for(operands)
    rng = np.random.default_rng(1)
    directions = [rng.normal(size=x.shape) * (x.dtype.kind == "f") for x in arrays]
    weights = treadle.tensor(rng.normal(size=primitive.evaluate(*arrays).shape))

    def along_a_line(distance):
        """The value and two derivatives. `sin` makes even a linear primitive's pullback count."""
        t = treadle.tensor(distance, dtype=treadle.float64, requires_grad=True)
        moved = [
            treadle.tensor(x) + t * direction if x.dtype.kind == "f" else treadle.tensor(x)
            for x, direction in zip(arrays, directions)
        ]
        value = (apply(primitive, *moved) * weights + t).sin().sum()
        (slope,) = treadle.autograd.grad(value, t, create_graph=True)
        (curvature,) = treadle.autograd.grad(slope, t)
        return np.array([value.item(), slope.item(), curvature.item()])

    step = 1e-6
    differences = (along_a_line(step) - along_a_line(-step)) / (2 * step)
    np.testing.assert_allclose(along_a_line(0.0)[1:], differences[:2], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_is_right_to_the_last_digits(dtype):
    x = np.concatenate([np.linspace(-7, 7, 9001), np.logspace(-30, 0, 500)]).astype(dtype)
    mpmath = pytest.importorskip("mpmath")  # Windows' math.erf is itself 3 ulp out.
    expected = np.array([float(mpmath.erf(value)) for value in x.tolist()], dtype)
    np.testing.assert_array_max_ulp(p.Erf().evaluate(x), expected, 3)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float32, np.float64])
def test_large_selections_keep_every_bit(dtype):
    rng = np.random.default_rng(0)
    condition = (rng.random((60, 50)) < 0.5).T
    values = [0, 1] if dtype in (np.bool_, np.int8) else [np.nan, -0.0, np.inf, 1.5]
    x, y = (rng.choice(values, shape).astype(dtype) for shape in [(3, 1, 60), ()])
    result = p.Where().evaluate(condition, x, np.asarray(y))
    assert result.flags.c_contiguous
    assert result.tobytes() == np.where(condition, x, y).tobytes()


def test_large_results_start_on_a_cache_line():
    tables = [0.1 * treadle.randn(100, 50 + extra) for extra in range(8)]
    assert {table.data_ptr() % 64 for table in tables} == {0}


@pytest.mark.parametrize("combine", [p.Combine.ADD, p.Combine.MAX, p.Combine.MIN])
@pytest.mark.parametrize("dtype", ["f4", "i8", "?"])
def test_many_reductions_of_few_terms(combine, dtype):
    x = np.random.default_rng(0).integers(-2, 3, (3, 500, 4)).astype(dtype)[..., ::2]
    if dtype == "f4":
        x[1, 7, 1] = np.nan
    expected = combine.ufunc.reduce(x, (0, 2), x.dtype, keepdims=True)
    np.testing.assert_array_equal(p.Reduce(combine, (0, 2)).evaluate(x), expected, strict=True)
