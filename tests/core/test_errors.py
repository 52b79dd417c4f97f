"""A mismatch is reported with the call's name and both shapes, from the user's line."""

import traceback

import pytest

import treadle

# Each is called with a float32[2, 3] and a float32[4, 5].
SHAPE_MISMATCHES = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x.sub_(y),
    "div": lambda x, y: x / y,
    "pow": lambda x, y: x**y,
    "remainder": lambda x, y: x % y,
    "gt": lambda x, y: x > y,
    "addcmul": lambda x, y: x.addcmul(y, y),
    "lerp": lambda x, y: x.lerp(x, y),
    "xlogy": lambda x, y: x.xlogy(y),
    "clamp": lambda x, y: x.clamp(max=y),
    "where": lambda x, y: treadle.where(x > 0, x, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 1),
    "logical_or": lambda x, y: x.logical_or(y),
    "isclose": lambda x, y: x.isclose(y),
    "dist": lambda x, y: x.dist(y),
    "cdist": lambda x, y: treadle.cdist(x, y),
    "matmul": lambda x, y: x @ y,
    "mm": lambda x, y: x.mm(y),
    "addmm": lambda x, y: x.addmm(x, y),
    "einsum": lambda x, y: treadle.einsum("ij,jk", x, y),
    "tensordot": lambda x, y: treadle.tensordot(x, y, 1),
    "cat": lambda x, y: treadle.cat([x, y]),
    "stack": lambda x, y: treadle.stack([x, y]),
    "view": lambda x, y: x.view_as(y),
    "reshape": lambda x, y: x.reshape(4, 5),
    "expand": lambda x, y: x.expand_as(y),
    "copy_": lambda x, y: x.copy_(y),
    "gather": lambda x, y: x.gather(1, y.long()),
    "take_along_dim": lambda x, y: x.take_along_dim(y.long(), 1),
    "scatter": lambda x, y: x.scatter(1, y.long(), y),
    "index_add": lambda x, y: x.index_add(0, treadle.arange(2), y),
    "index assignment": lambda x, y: x.__setitem__(..., y),
    "index": lambda x, y: x[y > 0],
    "grad": lambda x, y: setattr(x, "grad", y),
}

both_ways = pytest.mark.parametrize("compiled", [False, True])


def error_of(compiled, call, *arguments):
    with pytest.raises((RuntimeError, IndexError)) as caught:
        (treadle.compile(call) if compiled else call)(*arguments)
    place = f"{call.__code__.co_filename}:{call.__code__.co_firstlineno}"
    frames = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(caught.tb)]
    assert place in frames or place in "".join(traceback.format_exception_only(caught.value))
    return str(caught.value)


@both_ways
@pytest.mark.parametrize("name", SHAPE_MISMATCHES)
def test_shapes(name, compiled):
    message = error_of(compiled, SHAPE_MISMATCHES[name], treadle.ones(2, 3), treadle.ones(4, 5))
    assert message.startswith(f"{name}: ")
    assert "[2, 3]" in message
    assert "[4, 5]" in message


@both_ways
def test_dtypes(compiled):
    message = error_of(compiled, lambda x, y: x @ y, treadle.ones(2, 3), treadle.ones(3).double())
    assert message == "matmul: expected the same dtype, got float32[2, 3] and float64[3]"


@both_ways
def test_devices(compiled):
    message = error_of(compiled, lambda x: x.to("xpu:0"), treadle.ones(2))
    assert message.startswith("to: device 'xpu:0' is not available")


@both_ways
def test_a_bad_index_is_named_and_changes_nothing(compiled):
    table = treadle.zeros(3)
    call = lambda index: table.index_add_(0, index, treadle.ones(2))  # noqa: E731
    message = error_of(compiled, call, treadle.tensor([0, 7]))
    assert message.startswith("index_add: index 7 is out of bounds for a dimension of size 3")
    assert table.tolist() == [0, 0, 0]


@both_ways
def test_integer_division_by_zero(compiled):
    message = error_of(compiled, lambda x: 6 // x, treadle.tensor([3, 0]))
    assert message.startswith("floor_divide: ZeroDivisionError")


@pytest.mark.parametrize("function", [treadle.exp, treadle.sum, treadle.mean, treadle.cat])
def test_what_is_not_a_tensor(function):
    with pytest.raises(TypeError, match="expected a tensor"):
        function([1.0, 2.0])
