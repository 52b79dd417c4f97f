"""Matrix products and their relatives.

Each is a `Contract` on its operands' own axes, with nothing flattened or expanded, so that the
compiler can follow the batch axis through it.
"""

from __future__ import annotations

import functools
import string
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from treadle.core.dispatch import apply
from treadle.core.dtypes import promote_types
from treadle.core.execution import context
from treadle.core.functions.arguments import (
    check_same_dtype,
    check_tensors,
    describe,
    integers,
    wrap_axes,
)
from treadle.core.functions.promotion import Number, convert
from treadle.core.functions.reductions import accumulated
from treadle.core.precision import lowered
from treadle.core.primitives import Contract
from treadle.core.recording import recorded
from treadle.core.sizes import broadcasts_to
from treadle.core.state import is_tensor

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

Labels = Sequence[Hashable]


def _keeping(x: Tensor, labels: Labels, kept: set[Hashable]) -> tuple[Tensor, Labels]:
    """Sums out the axes whose labels are not kept."""
    axes = tuple(axis for axis, label in enumerate(labels) if label not in kept)
    if axes:
        is_long = any(x.shape[axis] != 1 for axis in axes)
        x = x.sum(axes) if is_long else x.squeeze(axes)
    return x, [label for label in labels if label in kept]


def _contract(
    name: str, x: Tensor, left: Labels, y: Tensor, right: Labels, result: Labels
) -> Tensor:
    """A two-operand einsum, in which an axis of size one broadcasts."""
    if name != "einsum" or set(left) & set(right) - set(result):
        if context.autocast:
            x, y = lowered(x), lowered(y)
        check_same_dtype(name, x, y)  # PyTorch promotes only an einsum that sums nothing.
    x_sizes, y_sizes = dict(zip(left, x.shape)), dict(zip(right, y.shape))
    x_kept, y_kept = set(left), set(right)
    for label in x_kept & y_kept:
        if x_sizes[label] != y_sizes[label]:
            if 1 not in (x_sizes[label], y_sizes[label]):
                raise _mismatch(name, x, y)
            (x_kept if x_sizes[label] == 1 else y_kept).remove(label)
    x, left = _keeping(x, left, x_kept & (y_kept | set(result)))
    y, right = _keeping(y, right, y_kept & (x_kept | set(result)))
    dtype = promote_types(x.dtype, y.dtype)
    x, y = convert(x, dtype), convert(y, dtype)
    numbers = list(dict.fromkeys([*left, *right]))
    return apply(
        Contract(*(tuple(map(numbers.index, term)) for term in (left, right, result))), x, y
    )


def _mismatch(name: str, x: Tensor, y: Tensor) -> RuntimeError:
    return RuntimeError(f"{name}: {describe(x)} and {describe(y)} cannot be multiplied")


@functools.cache
def _matmul_labels(x_ndim: int, y_ndim: int) -> Contract:
    batch = tuple(range(max(x_ndim, y_ndim) - 2))
    row, inner, column = range(len(batch), len(batch) + 3)
    return Contract(
        (*batch, row, inner)[-x_ndim:],
        (*batch, inner, column)[-y_ndim:] if y_ndim > 1 else (inner,),
        batch + (row,) * (x_ndim > 1) + (column,) * (y_ndim > 1),
    )


def _product(name: str, x: Tensor, y: Tensor, ranks: tuple[int, int] | None = None) -> Tensor:
    """`matmul`, or with `ranks` one of its forms that do not broadcast."""
    check_tensors(name, x, y)
    x_shape, y_shape = x._data.shape, y._data.shape
    if not x_shape or not y_shape or x_shape[-1] != y_shape[-2:][0]:
        raise _mismatch(name, x, y)
    if ranks and ((len(x_shape), len(y_shape)) != ranks or x_shape[:-2] != y_shape[:-2]):
        raise _mismatch(name, x, y)
    labels = _matmul_labels(len(x_shape), len(y_shape))
    if len(y_shape) > 2 and x_shape[:-2] != y_shape[:-2]:
        return _contract(name, x, labels.left, y, labels.right, labels.result)
    check_same_dtype(name, x, y)
    return apply(labels, x, y)


@recorded()
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The matrix product `input @ other`, from `(..., n, k)` and `(..., k, m)` to `(..., n, m)`.

    The leading axes broadcast. A vector counts as a row on the left and as a column on the right,
    and that axis is left out of the result.

    Examples:
        >>> (treadle.ones(5, 2, 3) @ treadle.ones(3, 4)).shape
        treadle.Size([5, 2, 4])
    """
    return _product("matmul", input, other)


@recorded()
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices, from `(n, k)` and `(k, m)` to `(n, m)`."""
    return _product("mm", input, mat2, (2, 2))


@recorded()
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of pairs of matrices, from `(b, n, k)` and `(b, k, m)` to `(b, n, m)`."""
    return _product("bmm", input, mat2, (3, 3))


@recorded()
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """The product of a matrix and a vector, from `(n, k)` and `(k,)` to `(n,)`."""
    return _product("mv", input, vec, (2, 1))


@recorded()
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The sum of the products of two vectors' elements."""
    return _product("dot", input, tensor, (1, 1))


@recorded()
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of all products of two vectors' elements: `result[i, j] = input[i] * vec2[j]`."""
    if input.ndim != 1 or vec2.ndim != 1:
        raise _mismatch("outer", input, vec2)
    return input.unsqueeze(1) * vec2


def _blend(name: str, input: Tensor, product: Tensor, beta: Number, alpha: Number) -> Tensor:
    check_same_dtype(name, input, product)
    if not broadcasts_to(input._data.shape, product._data.shape):
        raise RuntimeError(f"{name}: cannot add {describe(input)} to {describe(product)}")
    scale = convert(beta, input.dtype)
    # Where beta is zero, even a NaN in `input` is ignored.
    return (input * scale).where(scale != 0, scale) + product * convert(alpha, input.dtype)


@recorded()
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * mm(mat1, mat2)`. With a `beta` of 0, a NaN in `input` is ignored."""
    return _blend("addmm", input, _product("addmm", mat1, mat2, (2, 2)), beta, alpha)


@recorded()
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2)`: `addmm` for batches of matrices."""
    return _blend("baddbmm", input, _product("baddbmm", batch1, batch2, (3, 3)), beta, alpha)


@recorded()
def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Sequence[int]] = 2) -> Tensor:
    """Multiplies two tensors, and sums over pairs of their axes.

    An integer `dims` pairs the last so many axes of `a` with the first of `b`, and two lists name
    the axes of each. The result has the other axes of `a`, and then those of `b`.
    """
    if isinstance(dims, Sequence):
        a_dims, b_dims = (integers("tensordot", side) for side in dims)
    elif 0 <= dims <= min(a.ndim, b.ndim):
        a_dims, b_dims = tuple(range(-dims, 0)), tuple(range(dims))
    else:
        raise RuntimeError(f"tensordot: cannot sum {dims} axes of {describe(a)} and {describe(b)}")
    if len(a_dims) != len(b_dims):
        raise RuntimeError(f"tensordot: cannot pair the axes {a_dims} and {b_dims}")
    pairs = dict(
        zip(wrap_axes("tensordot", b_dims, b.ndim), wrap_axes("tensordot", a_dims, a.ndim))
    )
    left = list(range(a.ndim))
    right = [pairs.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    result = [label for label in left + right if label not in pairs.values()]
    return convert(_contract("tensordot", a, left, b, right, result), a.dtype)


@recorded()
def einsum(equation: str, *operands: Any) -> Tensor:
    """A sum of products in Einstein's notation, such as `"ij,jk->ik"` for a matrix product.

    Each letter names an axis, `...` stands for any number of axes, and letters that are not in the
    result are summed over. Without `->`, the result has the letters that appear once, in
    alphabetical order. Operands are contracted from left to right.

    Examples:
        >>> rows = treadle.tensor([[1.0, 2.0], [3.0, 4.0]])
        >>> treadle.einsum("bi,bi->b", rows, rows)
        tensor([ 5., 25.])
    """
    if not isinstance(equation, str):
        raise NotImplementedError("einsum: the sublist format is not supported; pass an equation")
    tensors = list(operands[0] if len(operands) == 1 and not is_tensor(operands[0]) else operands)
    check_tensors("einsum", *tensors)
    terms, result = _parse(equation, tensors)
    (x, left), *rest = map(_take_diagonals, tensors, terms)
    while rest:
        y, right = rest.pop(0)
        later = {label for _, labels in rest for label in labels} | set(result)
        needed = [label for label in dict.fromkeys([*left, *right]) if label in later]
        kept = needed if rest else result
        x, left = _contract("einsum", x, left, y, right, kept), kept
    if len(left) > len(result):
        x, left = _keeping(accumulated("einsum", x, None), left, set(result))
    return x if left == result else x.permute([left.index(label) for label in result])


def _parse(equation: str, tensors: list[Tensor]) -> tuple[list[Labels], Labels]:
    """The labels of each operand and of the result. An ellipsis becomes ..., -2, -1."""

    def refuse(reason: str) -> RuntimeError:
        shapes = ", ".join(map(describe, tensors))
        return RuntimeError(f"einsum: in {equation!r} on {shapes}, {reason}")

    def spelled_out(term: str, hidden: int) -> list[Hashable]:
        before, dots, after = term.partition("...")
        if not set(before + after) <= set(string.ascii_letters):
            raise refuse("subscripts must be letters, with at most one ellipsis in a term")
        return [*before, *(range(-hidden, 0) if dots else ()), *after]

    inputs, arrow, output = equation.replace(" ", "").partition("->")
    texts = inputs.split(",")
    if len(texts) != len(tensors):
        raise refuse(f"there are {len(texts)} terms for {len(tensors)} operands")
    hidden = [x.ndim - len(text.replace("...", "")) for text, x in zip(texts, tensors)]
    terms: list[Labels] = list(map(spelled_out, texts, hidden))
    if any(len(term) != x.ndim for term, x in zip(terms, tensors)):
        raise refuse("a term does not have one subscript for each axis")
    counts = Counter(inputs)
    if not arrow:
        output = "..." + "".join(c for c in sorted(string.ascii_letters) if counts[c] == 1)
    result = spelled_out(output, max(hidden))
    if len(set(result)) != len(result) or not set(result) <= set().union(*terms):
        raise refuse("each subscript of the output must appear once, and in an operand")
    return terms, result


def _take_diagonals(x: Tensor, term: Labels) -> tuple[Tensor, Labels]:
    """Leaves one axis for each label."""
    labels = list(term)
    for label, count in Counter(term).items():
        for _ in range(count - 1):
            first = labels.index(label)
            second = labels.index(label, first + 1)
            if x.shape[first] != x.shape[second]:
                raise RuntimeError(f"einsum: subscript {label} has two sizes in {describe(x)}")
            x = x.diagonal(0, first, second)
            del labels[second], labels[first]
            labels.append(label)
    return x, labels


@recorded()
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The cross product along `dim`: by default, the first axis of three elements."""
    check_same_dtype("cross", input, other)
    if dim is None:
        dim = input.shape.index(3) if 3 in input.shape else -1
    if input.ndim != other.ndim or not input.size(dim) == other.size(dim) == 3:
        raise RuntimeError(
            f"cross: expected three elements along dimension {dim}, "
            f"got {describe(input)} and {describe(other)}"
        )
    return (input * other.roll(-1, dim) - input.roll(-1, dim) * other).roll(-1, dim)
