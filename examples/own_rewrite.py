"""A rule of one's own that makes the compiler skip most of a matrix product.

The variance that a Gaussian process predicts is the diagonal of a product. Written as in the
textbook, it computes a whole matrix and then keeps one entry of each row.
"""

import timeit

import treadle
from treadle.graph import Node
from treadle.graph import primitives as p


def diagonal_of_product(node):
    """`(a @ b).diagonal()` needs only row `i` of `a` times column `i` of `b`."""
    match node:
        case Node(p.Diagonal(), [Node(p.Contract(left, right, (*batch, i, j)), [a, b])]):
            if i in left and i not in right and j in right and j not in left:
                right = tuple(i if label == j else label for label in right)
                return Node(p.Contract(left, right, (*batch, i)), (a, b))
    return None


def covariance(x, y):
    return (-0.5 * (x[:, None] - y).square()).exp()


def variance(queries):
    cross = covariance(queries, observed)
    return 1 - (cross @ precision @ cross.T).diagonal()


observed = treadle.linspace(-8, 8, 16)
precision = treadle.linalg.inv(covariance(observed, observed) + 0.1 * treadle.eye(16))
queries = treadle.linspace(-10, 10, 1000)

plain = treadle.compile(variance)
rewritten = treadle.compile(variance, rewrites=[diagonal_of_product])

print("rules that fired:", dict(rewritten.explain(queries).rewrites))
print(f"largest difference {(plain(queries) - rewritten(queries)).abs().max().item():.6f}")
for name, function in (("plain", plain), ("rewritten", rewritten)):
    seconds = min(timeit.repeat(lambda f=function: f(queries), number=1, repeat=20))
    print(f"{name} {seconds * 1e6:.0f} µs")
