"""Short programs that must do the same with `T` as PyTorch and as treadle: equal results, or
the same type of error. Each is statements separated by semicolons, of which the last is compared.
"""

import copy
import math
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import treadle
from tests.op_db import assert_agrees

PROGRAMS = {
    "construction": """
        T.tensor([[1, 2], [3, 4]]), T.tensor([1, 2.5]), T.tensor(True), T.tensor([]), T.tensor([[]])
        T.tensor(np.ones(2)), T.tensor([np.float64(1)]), T.tensor([np.ones(2, "f")]), T.tensor(np.int32(3))
        T.tensor(0.1, dtype=T.float64), T.tensor(range(3)), T.tensor([2**53 + 1]), T.tensor([1.9], dtype=int)
        T.tensor([T.tensor(1.0), 2.0]), T.tensor([[T.tensor(1), 2]]), T.tensor([T.ones(1), T.ones(1)])
        T.tensor([[1], [2, 3]])
        T.tensor([300], dtype=T.uint8)
        T.tensor([1], requires_grad=True)
        T.Tensor([1, 2]), T.Tensor(np.ones(2)), T.Tensor(2, 3).shape, T.Tensor().shape, T.Tensor(T.Size([2])).shape
        T.FloatTensor([1]), T.LongTensor([[1]]), T.LongTensor(3).shape, T.BoolTensor([1, 0]), T.DoubleTensor([0.1])
        isinstance(x, T.FloatTensor), isinstance(x, T.LongTensor), x.type(T.LongTensor), x.type("torch.IntTensor")
        T.zeros(np.int64(2), 3), T.ones([np.int32(1)]), T.zeros(()), T.zeros(size=(1, 2)), T.ones(T.tensor(2))
        T.zeros(-1)
        T.zeros(2.0)
        T.full((2,), 7), T.full((2,), True), T.full([1], T.tensor(0.5)), x.new_tensor([1]), x.new([1, 2])
        T.zeros_like(x, memory_format=T.preserve_format), T.ones_like(x, dtype=T.bool, device="cpu")
        T.arange(0, 1, 0.1), T.arange(5, 0, -2), T.arange(np.int64(3)), T.arange(T.tensor(2.0)), T.arange(end=2)
        x.to(T.float64), x.to("cpu", T.int32), x.to(i), x.to(x.device) is x, x.to(x, copy=True) is x
        T.finfo(T.float32).eps, T.finfo().tiny, T.finfo(T.float64).max, T.iinfo(T.int16).min
        str(T.device("cuda", 1)), repr(T.device("cuda:0")), x.device == T.device("cpu"), x.device.type
        x.shape.numel(), x.shape[1:].numel(), (x.shape + (2,)).numel(), x.size(-1), x.shape == (3, 4)
    """,
    "promotion": """
        i + 1, i + 1.5, i / 2, 2 / (i + 1), i * True, x * i[:1], i.int() + T.tensor(1), x + T.tensor(1.0).double()
        i.byte() + i.char(), i.byte() - 3, (i > 0) + 1, (i > 0) + (i > 1), i * T.tensor(0.5).double()
        np.float64(2) * x, x * np.float32(2), i + np.int8(1), x ** np.int64(2), 2 ** i, 2.0 ** x, i ** 5
        7 // (i + 1), -7 % (i + 1), x % -2.5, x // 0.1, i << 2, 1 << i, i ^ 1, ~i, -i, +i, abs(-x)
        x * np.ones(4), np.exp(x), x == None, x != "text", 3.0 in x, sum([x, x])
        i // 0
        i % T.tensor([1, 0, 1])
        i += 0.5
        i ** -1
        x + T.ones(3)
        x + "text"
        x @ x
        x @ x.t().double()
        T.einsum("i,j->ij", i, x[0])
        x.sum(axis=1, keepdims=True), T.cat([x, x], axis=1), x.argmax(axis=0), x.max(axis=1).values
        x.var(False), x.std(1, False, True), T.max(x, x.flip(0)), x.squeeze(0, 1), x.norm(dim=1, p=1)
        T.linalg.norm(x), T.linalg.norm(x, dim=0), T.linalg.norm(x, 1), T.linalg.norm(x, -inf, keepdim=True)
        T.tensor([2.0**k for k in range(-100, 100)]).log2().floor(), (10 ** T.arange(20.0).double()).log10().floor()
    """,
    "views": """
        y = x.t()[1:, ::2]; y.stride(), y.storage_offset(), y.is_contiguous(), x[None, :, None].stride()
        x.view(-1)[3] = 50; x.t()[0].mul_(2); x.diagonal().zero_(); x.unfold(1, 2, 2)[0, 1].add_(1); x
        x.reshape(6, 2)[0] = -1; x.t().reshape(-1)[2] = -5; x.flatten()[5] = 9; x.contiguous()[2] = 1; x
        x.t().view(-1)
        x.view(5, -1)
        x.view(-1, -1)
        x.expand(2, 4)
        x.sum(2)
        x.unsqueeze_(0).transpose_(1, 2).squeeze_(); x
        w = leaf([1.0, 2.0]); y = w * w; y.unsqueeze_(1); y.mul_(3); grad(y, w)
        y = x[0]; x.unsqueeze_(0); x.mul_(2); y + 1
        y = x[0]; x.data = T.ones(2); y.mul_(2); y + 1, x
        old = x.data; x.data = x * 2; x.data += 1; old, x
        [row for row in x], list(reversed(i)), len(x), x.tolist(), int(i[2]), float(x[1, 1]), "abc"[i[1]]
        list(T.tensor(1))
        bool(x)
    """,
    "indexing": """
        x[1], x[-1, -2], x[1:, None, ::3], x[..., 0], x[5:], x[i[1]], x[np.int64(1)], x[i[1] :], x[()], x[True]
        x[i], x[:, i], x[i, i], x[i[:, None], i], x[[0, -1]], x[np.array([1, 1])], x[range(2), [0, 3]], x[[]]
        x[x > 4], x[i > 0], x[i > 0, 1:], x[:, np.array([True, False, True, True])], x[[True, False, True]]
        y = T.arange(120).view(2, 3, 4, 5); y[:, i, :, i], y[:, i, i], y[0, :, i], y[..., i, None, i], y[:, x > 6]
        x[[i, i]], x[[[0, 1], [1, 2]]], x[i.int()], x[i].is_contiguous()
        x[3]
        x[:, T.tensor([4])]
        x[T.tensor([-4])]
        x[0, 0, 0]
        x[i, i[:2]]
        x[x[0] > 1]
        x[x]
        x[::-1]
        x[1] = 7; x[:, 2] = T.tensor([[[1, 2, 3]]]); x[2, :2] = T.tensor(0.5); x[i[0]][1] = 3; x
        x[i, i] = -x[0, :3]; x[:, [0, 3]] = T.tensor([5.0, 6.0]); x.t()[i, 2 - i] = 8; x
        x[x > 8] = 0; x[x < 2] = T.tensor(3.0); x[i > 1] = T.ones(4); x[:, x[0] > 2] *= 2; x
        y = T.zeros(2, 3, 4, 3); y[:, i, :, i] = T.arange(24.0).view(3, 2, 4); y[1, :, i] = x[:, :3]; y
        i[0] = 2.9; i[1:] += 1; i
        x[0] = T.ones(3)
        x[i] = T.ones(2, 4)
        x[T.tensor([3])] = 1
        w = leaf([1.0, 2.0, 3.0]); y = w * w; y[i[:2]] = w[1:] * 5; y[y > 12] = w[0]; y[2] *= 2; y, grad(y, w)
        w = leaf([1.0, 2.0, 3.0]); x[:, 1] = w; x[i, i] += w * w; x, grad(x * x, w)
        w = leaf([1.0, 2.0]); y = w * 2; y.zero_(); grad(y, w)
        x.gather(1, T.tensor([[-1]]))
        x.index_select(0, T.tensor([3]))
        x.scatter(1, T.tensor([[4]]), 1.0)
    """,
    "repeated indices": """
        w = leaf([1.0, 2.0, 3.0]); grad(w[[1, 1, 1, 0]], w)
        T.zeros(2).index_add(0, T.tensor([1, 1]), T.tensor([2.0, 5.0]))
        a = T.zeros(2); a[[1, 1]] += 1; a
        x.t().index_put_((i * 0,), T.ones(3), accumulate=True); x
    """,
    "edits of saved or overlapping tensors": """
        w = leaf([1.0, 2.0]); y = w.exp(); y[:1].mul_(2); y.sum().backward()
        w = leaf([1.0, 2.0]); y = w.sigmoid(); y[[0]] = 1; y.sum().backward()
        w = leaf([1.0, 2.0, 3.0]); y = w * x[:, 0]; x[i] = 1; y.sum().backward()
        w = leaf([1.0, 2.0]); y = w * w; w.detach().index_add_(0, i[:1], T.ones(1)); y.sum().backward()
        w = leaf([1.0, 2.0]); y = w + 1; y *= y; y.relu_(); grad(y, w)
        leaf([1.0]).add_(1)
        leaf([1.0, 2.0])[0] = 1
        leaf([1.0]).uniform_()
        a = T.ones(2, 2); a += a.t()
        i[1:] += i[:-1]
        T.ones(1).expand(3).add_(1)
        T.ones(1).expand(3).copy_(i)
        x[0] += x[1]; x[:, 0] *= x[:, 1]; x += x; x += x[:]; x
    """,
    "kinks, ties and zeros": """
        w = leaf([0.0, 2.0]); grad(T.where(w > 0, w.log(), w), w), grad(T.where(w > 0, w.where(w > 0, 1).log(), w), w)
        w = leaf([0.0, 0.0]); [grad(w.norm(p), w) for p in (2, 1, 3, 0.5, inf)], grad(w.abs(), w)
        w = leaf([[2.0, 2.0]]); grad(w.std(), w), grad(T.cdist(w, w), w), grad(w.dist(w), w)
        w = leaf([0.3] * 7); w.double().std() == 0, grad(w.double().std(), w)
        w = leaf(0.0); a = grad(w**2, w); b = grad(a, w); a, b, grad(b, w), grad(w**0, w)
        w = leaf(2.0); grad(0**w, w), grad(T.tensor(0.0) ** w, w)
        w = leaf([0.0, 1.0]); a = grad(w ** T.tensor([2.0, 0.0]), w); a, grad(a, w)
        w = leaf([5.0, 5.0, 1.0]); grad(w.max(), w), grad(w.amax(0), w), grad(w.max(0)[0], w), grad(w.median(), w)
        w = leaf([0.0, 1.0]); grad(w.maximum(T.ones(2)), w), grad(w.relu(), w), grad(w.clamp(0, 1), w)
        w = leaf([[2.0, 0.0, 3.0], [0.0, 0.0, 4.0]]); a = grad(w.prod(1), w); a, grad(a * x[:2, :3], w)
        w = leaf([2.0, 0.0, 3.0, 0.0, 5.0]); a = grad(w.cumprod(0), w); a, grad(a * a, w)
        w = leaf([-1.0, 1.0]); grad(w.asin(), w), grad(w.acos(), w), grad(T.atan2(w * 0, w * 0), w)
    """,
    "higher derivatives": """
        w = leaf([0.2, 0.7]); [grad(grad(grad(f(w), w) ** 2, w), w) for f in (T.sigmoid, T.asin, T.acos, T.logit)]
        w = leaf([0.2, 0.7]); [grad(grad(f(w), w), w) for f in (T.sinh, T.cosh, T.log2, T.rsqrt, T.reciprocal)]
        w = leaf([0.2, 0.7]); [grad(grad(f(w, 0) ** 3, w) ** 2, w) for f in (T.softmax, T.log_softmax, T.logsumexp)]
        w = leaf([0.2, 0.7]); [grad(grad(f(w, w.flip(0)), w) ** 2, w) for f in (T.xlogy, T.logaddexp)]
        w = leaf([0.2, 0.7, 2.0]); [grad(grad(f(w) ** 3, w) ** 2, w) for f in (T.norm, T.std, T.var, T.relu)]
        w = leaf([3.0, 5.0]); a = grad(w.max(0)[0] ** 3, w); a, grad(a, w)
        w = leaf(3.0); h = w * w; grad(h * h + h, w)
    """,
    "floating point": """
        y = T.full((10**6,), 0.1); y.sum(), y.mean(), y.cumsum(0)[-1], y.view(-1, 2).sum(0)
        T.ones(1, 2).expand(2**25, 2).mean(0)
        y = T.tensor([10000.0, 10001.0, 10002.0]); y.var(), y.std()
        y = T.tensor([1.0, nan, 3.0]); y * 0, y.relu(), y.clamp(0, 1), y.maximum(-y), y.max(), y.min(0), y.argmax()
        y = T.tensor([1.0, nan, 3.0]); y.sort(), y.sort(descending=True), y.topk(1), y.median(), y.sign(), y.norm()
        T.tensor(90.0).exp(), T.tensor([89.0, -89.0]).sinh(), T.tensor(89.0).cosh(), T.ones(1) * 1e39
        w = leaf([-200.0, 200.0]); [(f(w), grad(f(w), w)) for f in (T.sigmoid, T.tanh)]
        w = leaf([0.0, 0.0, -inf]); w.softmax(0), w.logsumexp(0), grad(w.log_softmax(0)[0], w)
        T.tensor([[-inf, -inf], [inf, 1.0], [1e30, 1e30]]).logsumexp(1)
        (T.ones(1) * (1 / 7)).item(), (T.ones(1) / 3).item(), T.tensor([0.0, -0.0]).reciprocal()
        y = T.empty(0, 2); y.sum(), y.mean(0), y.prod(), y.amax(1), y.all(), y.softmax(0), y.t() @ y
        T.empty(0).max()
    """,
    "sharing and copying": """
        a = np.ones(3); copied, shared = T.tensor(a), T.from_numpy(a); a[0] = 5; copied, shared, T.as_tensor(a)
        a = np.ones(10**5, "f"); copied = T.tensor(a); a[0] = 5; copied[0], T.as_tensor(a, T.float64)[0]
        x.numpy()[0] = 5; np.asarray(x)[1] = 6; np.array(x)[2] = 7; x
        np.from_dlpack(x)[0] = 5; a = np.ones(2); y = T.from_dlpack(a); a[0] = 3; x, y
        leaf([1.0]).numpy()
        T.from_numpy([1])
        T.tensor(np.array(["text"]))
        w = leaf([1.0]); w.grad = T.ones(1); w.note = [1]; v = copy.deepcopy(w); v.data += 1; w, v, v.grad, v.note
        w = leaf([1.0]); w.note = 2; v = pickle.loads(pickle.dumps([w, w])); v[0] is v[1], v[0].requires_grad, v[0].note
        pickle.loads(pickle.dumps([x.t()[1:], i > 0])), pickle.loads(pickle.dumps(x.dtype)) is x.dtype
        copy.copy(x).add_(1); x
        copy.deepcopy(leaf([1.0]) * 2)
        x.apply_(lambda a: a * a); x.map_(x[0].clone(), lambda a, b: a - b); x
        leaf([1.0]).grad = T.ones(2)
        (leaf([1.0]) * 2).requires_grad = False
    """,
    "printing": """
        [repr(y) for y in (x, i, i > 0, x / 7, -x / 7, x[0, 1], x.view(2, 2, 3), i - 1, leaf([0.5]))]
        [repr(T.tensor(y)) for y in ([], [[]], [1e-6, 1.0], [1e9], [nan, 1.5, -inf], [1.0, 5000.0], [0.0], True)]
        repr(T.arange(2000)), repr(T.arange(30.0) / 3), repr(T.arange(4000.0).view(40, 100) % 7)
        repr(x.double()[0]).replace(T.__name__, ""), f"{x[1, 1]:.2f} {i[1]} {i}"
    """,
}


def run(library, program):
    def grad(y, x):
        return library.autograd.grad(y.sum(), x, create_graph=True)[0]

    names = {
        "T": library,
        "x": library.arange(12.0).view(3, 4),
        "i": library.arange(3),
        "leaf": lambda values: library.tensor(values, requires_grad=True),
        "grad": grad,
        **{"np": np, "copy": copy, "pickle": pickle, "inf": math.inf, "nan": math.nan},
    }
    *statements, last = program.split("; ")
    exec("\n".join(statements), names)
    try:
        expression = compile(last, "<program>", "eval")
    except SyntaxError:
        return exec(last, names)
    return eval(expression, names)


@pytest.mark.parametrize(
    "program", [line.strip() for text in PROGRAMS.values() for line in text.strip().splitlines()]
)
def test_program(program):
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = tree_leaves(run(torch, program))
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        with pytest.raises(type(error)):
            run(treadle, program)
        return
    with warnings.catch_warnings(action="error"):
        actual = tree_leaves(run(treadle, program))
    assert len(actual) == len(expected)
    for position, pair in enumerate(zip(actual, expected)):
        assert_agrees(*pair, f"result {position}")
