"""Seeded random graphs of primitives, and two ways to run them: NumPy and machine code."""

import ctypes
import math
import mmap
import random
import sys

import numpy as np

from treadle.compiler.cpu.program import Program
from treadle.compiler.graph import Graph, Input, Node
from treadle.core import primitives as p
from treadle.core.primitives import Combine, TensorType

SIZES = [1, 1, 2, 2, 3, 4, 5, 6, 7, 8, 12, 13, 16, 17, 31, 32, 37, 67, 131]
PROT_NONE, PAGE_NOACCESS = 0, 1
LARGEST = 60_000


def evaluate(graph, inputs):
    """The outputs, and then what the inputs become."""
    values = {}
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            if isinstance(node.primitive, Input):
                values[node] = inputs[node.primitive.position]
            else:
                values[node] = node.primitive.evaluate(*(values[x] for x in node.operands))
    after = [values[graph.stores[i]] if i in graph.stores else x for i, x in enumerate(inputs)]
    return [values[node] for node in graph.outputs] + after


def execute(graph, inputs, target=None):
    program = Program(graph, target)
    arrays = [fenced(*type_) for type_ in (*graph.inputs, *(x.type for x in graph.outputs))]
    program.addresses[: len(arrays)] = [array.ctypes.data for array in arrays]
    program.arena[:] = 0xFF  # NaN, for any kernel that reads what nothing wrote.
    for _ in range(2):
        for array, values in zip(arrays, inputs):
            array[...] = values
        program.run()
    return arrays[len(inputs) :] + arrays[: len(inputs)]


def fenced(shape, dtype):
    """An array that ends where a page that faults begins."""
    nbytes = math.prod(shape) * dtype.itemsize
    size = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(block.ctypes.data + size)
    page = ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        previous = ctypes.byref(ctypes.c_uint32())
        assert ctypes.windll.kernel32.VirtualProtect(fence, page, PAGE_NOACCESS, previous)
    else:
        assert ctypes.CDLL(None).mprotect(fence, page, PROT_NONE) == 0
    return np.ndarray(shape, dtype, block, size - nbytes)


class RandomGraph:
    """Values are small integers, even as floats, so that any order of summation is exact."""

    def __init__(self, seed, steps=14, dtype=None, sizes=SIZES):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtype = np.dtype(self.random.choice(["f4", "f4", "f4", "f8", "i8", "i4"]))
        self.dtype, self.sizes = dtype or self.dtype, sizes
        self.inputs, self.input_nodes = [], []
        self.pool = [self.input(self.shape(self.random.randint(1, 4)))]
        moves = [getattr(self, name) for name in dir(self) if name.startswith("try_")]
        while len(self.pool) < steps:
            x = self.random.choice(self.pool[-3:] if self.random.random() < 0.8 else self.pool)
            node = self.random.choice(moves)(x)
            if node is not None and node.type.size <= LARGEST and len(node.shape) <= 6:
                self.pool.append(node)
        stores = {}
        for position, node in enumerate(self.input_nodes):
            fits = [x for x in self.pool + self.input_nodes if x.type == node.type]
            if self.random.random() < 0.3:
                stores[position] = self.random.choice(fits)
        outputs = (self.pool[-1], *self.random.sample(self.pool, self.random.randint(0, 2)))
        self.graph = Graph(tuple(x.type for x in self.input_nodes), outputs, stores, ())

    def size(self):
        return 0 if self.random.random() < 0.01 else self.random.choice(self.sizes)

    def shape(self, ndim):
        while math.prod(shape := tuple(self.size() for _ in range(ndim))) > LARGEST:
            pass
        return shape

    def input(self, shape, dtype=None, low=-2, high=3):
        self.inputs.append(self.numbers.integers(low, high, shape).astype(dtype or self.dtype))
        type_ = TensorType(shape, self.inputs[-1].dtype)
        self.input_nodes.append(Node(Input(len(self.input_nodes), type_)))
        return self.input_nodes[-1]

    def number(self, value):
        return Node(p.Constant(np.array(value, self.dtype)))

    def some(self, shape, fresh=0.4):
        fits = [x for x in self.pool if x.shape == shape]
        if fits and self.random.random() > fresh:
            return self.random.choice(fits)
        if self.random.random() < 0.2:
            return Node(p.Expand(shape), (self.number(0),))
        return self.input(shape)

    def small(self, x):
        """Keeps products from outgrowing float32's integers."""
        return Node(p.Maximum(), (Node(p.Minimum(), (x, self.number(3))), self.number(-3)))

    def axis(self, x):
        return self.random.randrange(len(x.shape))

    def try_binary(self, x):
        shape = tuple(n if self.random.random() < 0.8 else 1 for n in x.shape)
        y = self.some(shape[self.random.random() < 0.2 :])
        primitive = self.random.choice([p.Add(), p.Add(), p.Subtract(), p.Maximum(), p.Multiply()])
        return Node(
            primitive, (self.small(x), self.small(y)) if primitive == p.Multiply() else (x, y)
        )

    def try_where(self, x):
        y, unary = self.some(x.shape), p.Abs() if len(self.pool) % 2 else p.Negate()
        return Node(p.Where(), (Node(p.Less(), (x, y)), Node(unary, (x,)), y))

    def try_any(self, x):
        if x.shape:
            found = Node(
                p.Reduce(Combine.MAX, (self.axis(x),)), (Node(p.Equal(), (x, self.number(2))),)
            )
            return Node(p.Where(), (found, x, self.number(1)))

    def try_iota(self, x):
        if x.shape:
            return Node(p.Add(), (x, Node(p.Cast(self.dtype), (Node(p.Iota(x.shape[-1])),))))

    def try_permute(self, x):
        return Node(p.Permute(tuple(self.random.sample(range(len(x.shape)), len(x.shape)))), (x,))

    def try_reshape(self, x):
        left, shape = x.type.size, []
        for _ in range(self.random.randint(0, 3) if left else 0):
            shape.append(self.random.choice([n for n in range(1, 200) if left % n == 0]))
            left //= shape[-1]
        return Node(p.Reshape((*shape, left)), (x,))

    def try_merge(self, x):
        if len(x.shape) > 1:
            i = self.random.randrange(len(x.shape) - 1)
            merged = (*x.shape[:i], x.shape[i] * x.shape[i + 1], *x.shape[i + 2 :])
            return Node(p.Reshape(merged), (x,))

    def try_expand(self, x):
        return Node(p.Expand((self.size(), *(self.size() if n == 1 else n for n in x.shape))), (x,))

    def slice(self, x):
        def part(size):
            if self.random.random() < 0.5 or not size:
                return range(size)
            start = self.random.randrange(size)
            kept = range(start, self.random.randint(start + 1, size), self.random.choice([1, 1, 2]))
            return kept[::-1] if self.random.random() < 0.2 else kept

        return p.Slice(tuple(map(part, x.shape)))

    def window(self, x):
        if x.shape and x.shape[axis := self.axis(x)] >= 5:
            size, step, dilation = (self.random.randint(1, most) for most in (3, 3, 2))
            return p.Window(axis, size, step, dilation)
        return self.slice(x)

    def try_slice(self, x):
        return Node(self.slice(x), (x,))

    def try_window(self, x):
        return Node(self.window(x), (x,))

    def try_update(self, x):
        view = self.window(x) if self.random.random() < 0.5 else self.slice(x)
        combine = self.random.choice([Combine.ADD, Combine.SET])
        value = self.some(view.infer(x.type).shape)
        return Node(
            p.Update(view, Combine.ADD if isinstance(view, p.Window) else combine), (x, value)
        )

    def try_unwindow(self, x):
        if len(x.shape) > 1 and x.type.size:
            axis, step = self.random.randrange(len(x.shape) - 1), self.random.randint(1, 3)
            shape = list(x.shape[:-1])
            shape[axis] = (shape[axis] - 1) * step + x.shape[-1]
            zeros = Node(p.Expand(tuple(shape)), (self.number(0),))
            return Node(p.Update(p.Window(axis, x.shape[-1], step), Combine.ADD), (zeros, x))

    def try_concatenate(self, x):
        if x.shape:
            axis = self.axis(x)
            size = self.random.choice([x.shape[axis], min(self.size(), 8)])
            y = self.some((*x.shape[:axis], size, *x.shape[axis + 1 :]))
            return Node(p.Concatenate(axis), (x, y))

    def try_reduce(self, x):
        axes = tuple(axis for axis in range(len(x.shape)) if self.random.random() < 0.4)
        if self.random.random() < 0.3 and x.type.size:
            return Node(p.Reduce(self.random.choice([Combine.MAX, Combine.MIN]), axes), (x,))
        return Node(p.Reduce(Combine.ADD, axes), (self.small(x),))

    def try_scan(self, x):
        if x.shape and self.random.random() < 0.5:
            return Node(p.Scan(Combine.ADD, self.axis(x)), (self.small(x),))

    def try_sort(self, x):
        if x.shape and self.random.random() < 0.2:
            axis = self.axis(x)
            count = self.random.choice([None, min(x.shape[axis], 2)])
            sort = p.ArgSort(axis, self.random.random() < 0.5, count)
            return Node(p.Cast(self.dtype), (Node(sort, (x,)),))

    def try_contract(self, x):
        left = tuple(range(len(x.shape)))
        shared = [label for label in left if self.random.random() < 0.5]
        sizes = dict(enumerate(x.shape)) | {9: self.size()}
        right = tuple(self.random.sample([*shared, 9], len(shared) + 1))
        kept = [label for label in sizes if label not in shared or self.random.random() < 0.25]
        if math.prod(sizes.values()) > 20 * LARGEST:
            return None
        contract = p.Contract(left, right, tuple(self.random.sample(kept, len(kept))))
        x, shape = self.small(x), tuple(sizes[label] for label in right)
        products = [Node(contract, (x, self.small(self.some(shape)))) for _ in range(2)]
        return Node(p.Add(), tuple(products)) if self.random.random() < 0.3 else products[0]

    try_contract_again = try_contract

    def index(self, shape, rows):
        return self.input(shape, self.random.choice(["i8", "i4"]), -1, rows + 1)

    def try_gather(self, x):
        if x.shape:
            axis = self.axis(x)
            picks = tuple(min(size, 17) for size in self.shape(self.random.randint(0, 2)))
            rows = Node(p.Gather(axis), (x, self.index(x.shape[:axis] + picks, x.shape[axis])))
            if picks and rows.type.size < 20 * LARGEST and self.random.random() < 0.5:
                return Node(p.Reduce(Combine.ADD, (axis + len(picks) - 1,)), (rows,))
            return rows

    def try_scatter(self, x):
        batch = self.random.randint(0, min(1, len(x.shape)))
        picks, rows = self.random.randint(batch, len(x.shape)), self.size()
        shape = (*x.shape[:batch], rows, *x.shape[picks:])
        if math.prod(shape) <= LARGEST:
            combine = self.random.choice([Combine.ADD, Combine.ADD, Combine.SET, Combine.MAX])
            operands = self.some(shape), self.index(x.shape[:picks], rows), self.small(x)
            return Node(p.Scatter(combine, batch), operands)
