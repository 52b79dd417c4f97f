"""`treadle.compile(fn, rewrites=...)`. Most rules here change values, so that firing shows."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest

import treadle
from treadle import nn
from treadle.graph import Node, VerificationError
from treadle.graph import primitives as p

X = treadle.arange(-6.0, 6.0).reshape(4, 3)
INT64, ADD = np.dtype("i8"), p.Combine.ADD


def exponential(x):
    return x.exp()


def instead_of_exp(replacement):
    def my_rule(node):
        return replacement(*node.operands) if node.primitive == p.Exp() else None

    return my_rule


to_abs = instead_of_exp(lambda x: Node(p.Abs(), [x]))


def test_functions_share_no_program_that_another_rule_made():
    to_negation = instead_of_exp(lambda x: Node(p.Negate(), [x]))  # It has the same name.
    cases = [([], X.exp()), ([to_abs], X.abs()), ([to_negation], -X), ([], X.exp())]
    compiled = [treadle.compile(exponential, rewrites=rules) for rules, _ in cases]
    for _ in range(3):
        for function, (_, expected) in zip(compiled, cases):
            treadle.testing.assert_close(function(X), expected)


def test_every_flush_is_rewritten_and_explained():
    @treadle.compile(rewrites=[to_abs])
    def twice(x):
        return (x - x.exp().sum().item()).exp()

    assert treadle.equal(twice(X), (X - 36).abs())
    assert twice.explain(X).rewrites["my_rule"] == 2
    assert "1 my_rule" in str(twice.explain(X))
    assert "exp" not in str(treadle.compile(exponential, rewrites=[to_abs]).profile(X))


def test_a_program_for_varying_sizes_is_rewritten():
    total = treadle.compile(lambda x: x.exp().sum(0), rewrites=[to_abs])
    for rows in range(2, 9):
        x = -treadle.ones(rows, 3)
        assert total(x).tolist() == [rows] * 3


def test_a_module_and_its_copy_keep_their_rules():
    def drop_tanh(node):
        return node.operands[0] if node.primitive == p.Tanh() else None

    module = treadle.compile(nn.Tanh(), rewrites=[drop_tanh])
    assert treadle.equal(module(X), X) and treadle.equal(copy.deepcopy(module)(X), X)


def test_a_rule_may_compute_with_tensors_and_cannot_remove_a_check():
    def fill(node):
        if isinstance(node.primitive, p.Require | p.Gather):
            return Node(p.Constant(treadle.ones(node.shape).numpy().astype(node.dtype)))

    pick = treadle.compile(lambda x, rows: x.index_select(0, rows), rewrites=[fill])
    for _ in range(3):
        assert pick(X, treadle.tensor([2])).tolist() == [[1, 1, 1]]
    with pytest.raises(IndexError):
        pick(X, treadle.tensor([4]))


def as_int(x):
    return Node(p.Cast(INT64), [x])


def beside(x, other):
    """Of the type of `x`, whatever the shape of `other`."""
    total = Node(p.Reduce(ADD, tuple(range(len(other.shape)))), [other])
    return Node(p.Add(), [x, Node(p.Cast(x.dtype), [Node(p.Reshape(()), [total])])])


class Mine(p.Elementwise):
    ufunc = np.cbrt


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (as_int, r"replaced Exp.*test_rewrites.py.*by int64\[4, 3\]"),
        (lambda x: Node(p.Permute((1, 0)), [x]), r"replaced .* by float32\[3, 4\]"),
        (lambda x: 3, "replaced .* by 3"),
        (lambda x: Node(p.Exp(), [x]), "keeps firing"),
        (lambda x: Node(p.Add(), [as_int(x), x]), "made Add.*test_rewrites.py.*differ in dtype"),
        (lambda x: Node(p.Add(), [x]), "takes 2 operands"),
        (lambda x: Node(p.Not(), [x]), "not defined for float32"),
        (lambda x: beside(x, Node(p.Log(), [as_int(x)])), "not defined for int64"),
        (lambda x: Node(p.Reduce(ADD, (-1,)), [x]), "along those axes"),
        (lambda x: Node(p.Scan(ADD, 2), [x]), "no such axis"),
        (lambda x: Node(p.Permute([0, 1]), [x]), "must be tuples"),
        (lambda x: Node(p.Cast(np.float32), [x]), "NumPy dtypes"),
        (lambda x: beside(x, Node(p.Diagonal(), [x])), "does not fit"),
        (lambda x: beside(x, Node(p.Window(1, 2, 1, -1), [x])), "does not fit"),
        (lambda x: beside(x, Node(p.Contract((0, 1), (0, 2), (0,)), [x, x])), "at least two"),
        (lambda x: Node(Mine(), [x]), "not one of the primitives"),
    ],
)
def test_a_faulty_rule_is_named_and_changes_nothing(replacement, message):
    total = treadle.zeros(4, 3)
    step = treadle.compile(lambda x: total.add_(x.exp()), rewrites=[instead_of_exp(replacement)])
    with pytest.raises(VerificationError, match=f"rewrite my_rule .*{message}"):
        step(X)
    assert not total.any()


def test_a_rule_that_raises_is_named():
    with pytest.raises(ZeroDivisionError, match="raised by rewrite my_rule, on Exp"):
        treadle.compile(exponential, rewrites=[instead_of_exp(lambda x: 1 / 0)])(X)


@pytest.mark.parametrize("rewrites", [to_abs, ["to_abs"]])
def test_rewrites_must_be_a_list_of_functions(rewrites):
    with pytest.raises(TypeError, match="rewrites must be a list of functions"):
        treadle.compile(exponential, rewrites=rewrites)


def test_rules_that_cannot_apply_give_a_warning():
    inner = treadle.compile(exponential, rewrites=[to_abs])
    with pytest.warns(UserWarning, match="rewrites of exponential are not applied"):
        treadle.testing.assert_close(treadle.compile(lambda x: inner(x))(X), X.exp())


def test_the_guide_runs():
    page = (Path(__file__).parents[2] / "docs" / "rewrites.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(code, namespace := {})
    assert namespace["double"](treadle.full((1,), 200.0)).item() == 400
