"""Each stage prints and verifies."""

from dataclasses import replace

import numpy as np
import pytest

from treadle.compiler.cpu.target import current
from treadle.compiler.graph import Graph, Input, Node
from treadle.compiler.graph.verify import VerificationError, verify_graph
from treadle.compiler.loops.nests import Buffer, Index, Literal, Var
from treadle.compiler.loops.verify import verify_nests
from treadle.compiler.pipeline import CpuPipeline, CudaPipeline, Pipeline
from treadle.core import primitives as p
from treadle.core.devices import CUDA
from treadle.core.primitives import Combine, TensorType

FLOAT32, INT64 = np.dtype("f4"), np.dtype("i8")
TYPES = TensorType((4, 3), FLOAT32), TensorType((5,), INT64)
X, ROWS = (Node(Input(position, type_)) for position, type_ in enumerate(TYPES))


def apply(primitive, *operands):
    return Node(primitive, operands, "model.py:7")


def giving(*outputs, stores=None, checks=()):
    return Graph(TYPES, outputs, stores or {}, checks)


def centred():
    total = apply(p.Reduce(Combine.ADD, (1,)), apply(p.Reshape((4, 3)), X))
    return apply(p.Subtract(), apply(p.Exp(), X), total)


def test_each_stage_prints():
    pipeline = CpuPipeline(giving(centred()), current(), threads=1)
    assert "float32[4, 1] = Reduce" in str(pipeline.graph)
    assert str(pipeline.nests).startswith("for a<4, b<3:\n    t0[a] += in0[a, b]\n")
    assert "cycles\nphase 0, untiled, on worker 0\n  for a<4" in str(pipeline.schedule)
    on_gpu = CudaPipeline(giving(apply(p.Transfer(device=CUDA), centred())), processors=4)
    assert "exp(in0[a, b])" in str(on_gpu.schedule)


def made_too_early():
    node = apply(p.Exp(), X)
    node.serial = X.serial - 1
    return node


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (giving(Node(Input(0, TYPES[1]))), "the graph's input is float32"),
        (giving(Node(Input(2, TYPES[1]))), "the graph's input is None"),
        (giving(made_too_early()), "before its operand"),
        (giving(apply(p.Where(), X, X, X)), "not boolean"),
        (giving(apply(p.Reshape((13,)), X)), "does not fit"),
        (giving(apply(p.Expand((4, 6)), X)), "does not fit"),
        (giving(apply(p.Permute((0, 0)), X)), "does not fit"),
        (giving(apply(p.Slice((range(5), range(3))), X)), "does not fit"),
        (giving(apply(p.Contract((0, 1), (1, 2), (0, 2)), X, X)), "do not fit its labels"),
        (giving(apply(p.Gather(), X, X)), "not of integers"),
        (giving(apply(p.Scatter(Combine.ADD), X, ROWS, X)), "its values do not fit"),
        (giving(apply(p.Update(p.Permute((1, 0)), Combine.SET), X, X)), "its view is"),
        (giving(apply(p.Concatenate(0), X, ROWS)), "do not fit together"),
        (giving(stores={1: X}), "stored to input 1"),
        (giving(checks=(X,)), "is no Require"),
    ],
)
def test_a_malformed_graph_is_refused(graph, message):
    with pytest.raises(VerificationError, match=message):
        verify_graph(graph)


def with_first_index(access, index):
    return replace(access, indices=(index, *access.indices[1:]))


@pytest.mark.parametrize(
    ("part", "damage", "message"),
    [
        ("value", lambda x: with_first_index(x, x.indices[0].plus(Index((), 1))), "1 to 4 in"),
        ("target", lambda x: with_first_index(x, x.indices[0].times(-1)), "-3 to 0 in"),
        ("value", lambda x: with_first_index(x, Index.of(Var(4))), "of another nest"),
        ("value", lambda x: replace(x, indices=x.indices[1:]), "number of indices"),
        ("value", lambda x: replace(x, buffer=Buffer(*TYPES[0])), "nothing has written"),
        ("fresh", lambda _: False, "nothing has written"),
        ("value", lambda _: Literal.of(1, INT64), "differ in dtype"),
        ("target", lambda x: replace(x, buffer=replace(x.buffer, slot=0)), "not stored to"),
    ],
)
def test_a_malformed_nest_is_refused(part, damage, message):
    lowered = Pipeline(giving(centred())).nests
    total = lowered.nests[0]
    lowered.nests[0] = total.with_statement(**{part: damage(getattr(total.statements[0], part))})
    with pytest.raises(VerificationError, match=f"model.py:7: .*{message}"):
        verify_nests(lowered)
