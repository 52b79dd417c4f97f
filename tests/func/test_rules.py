"""Every primitive under `vmap`, against a loop, and under `jvp`, against finite differences."""

import itertools

import numpy as np
import pytest

import treadle
from tests.core.test_primitives import ADD, CASES, FAMILIES, ROWS, arrays_for, cases
from treadle.core import primitives as p
from treadle.core.dispatch import apply
from treadle.distributed.collectives import AllReduce
from treadle.func import jvp, rules, vmap

BITS = [p.And, p.Or, p.Xor, p.ShiftLeft, p.ShiftRight, p.FloorDivide]
ALL_CASES = [
    *CASES,
    *[(kind(), (3, 1), (2, 1, 4)) for kind in (p.Less, p.LessEqual, p.Equal)],
    *[(kind(), ROWS, np.array([1, 2])) for kind in BITS],
    (p.Not(), ROWS),
    (p.ArgSort(1, descending=True, count=2), (3, 4)),
    (p.Require(IndexError, ""), ROWS < 9, ROWS),
    (p.Factorize("slogdet", ((), ())), (2, 3, 3)),
    (p.Update(p.Expand((2, 1, 3)), ADD), (3,), (2, 1, 3)),
]
WITHOUT_OPERANDS = {p.Constant, p.Iota, p.SizeOf}


def test_every_primitive_has_both_rules():
    exported = [getattr(p, name) for name in p.__all__]
    kinds = {x for x in exported if isinstance(x, type) and issubclass(x, p.Primitive)}
    kinds -= FAMILIES | WITHOUT_OPERANDS
    assert kinds == {type(case[0]) for case in ALL_CASES}
    assert all(rules.batch.dispatch(kind) is not rules.batch.dispatch(object) for kind in kinds)
    # The others give no floats, or have the gradient of the composite that applies them.
    differentiable = {kind for kind in kinds if kind.vjp is not p.Primitive.vjp} - {p.Factorize}
    assert differentiable == {type(case[0]) for case in CASES}


@pytest.mark.parametrize("case", ALL_CASES, ids=lambda case: repr(case[0]))
def test_batching_rule(case):
    primitive, *operands = case
    arrays = arrays_for(operands)
    for dims in itertools.product([0, None], repeat=len(arrays)):
        if 0 not in dims:
            continue
        examples = [
            [x if dim is None else np.roll(x, shift) for x, dim in zip(arrays, dims)]
            for shift in range(5)
        ]
        given = [
            treadle.tensor(column[0] if dim is None else np.stack(column))
            for column, dim in zip(zip(*examples), dims)
        ]
        actual = vmap(lambda *x: apply(primitive, *x), dims)(*given).numpy()
        expected = np.stack([primitive.evaluate(*example) for example in examples])
        np.testing.assert_allclose(actual, expected, rtol=1e-12, strict=True)


@cases
def test_forward_rule(case):
    primitive, *operands = case
    arrays, rng = arrays_for(operands), np.random.default_rng(1)
    floats = {i: x for i, x in enumerate(arrays) if x.dtype.kind == "f"}
    directions = [rng.normal(size=x.shape) for x in floats.values()]

    def function(*values):
        given = dict(zip(floats, values))
        return apply(primitive, *[given.get(i, treadle.tensor(x)) for i, x in enumerate(arrays)])

    def moved(distance):
        return [treadle.tensor(x + distance * step) for x, step in zip(floats.values(), directions)]

    _, tangent = jvp(function, tuple(moved(0)), tuple(map(treadle.tensor, directions)))
    difference = (function(*moved(1e-6)) - function(*moved(-1e-6))) / 2e-6
    np.testing.assert_allclose(tangent.numpy(), difference.numpy(), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    "transformed", [lambda f, x: vmap(f)(x), lambda f, x: jvp(f, (x,), (x,))], ids=["vmap", "jvp"]
)
def test_a_primitive_with_an_effect_is_refused(transformed):
    with pytest.raises(RuntimeError, match="AllReduce acts outside this process"):
        transformed(lambda x: apply(AllReduce("SUM"), x, treadle.zeros(())), treadle.ones(2, 3))
