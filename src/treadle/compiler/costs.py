"""The cost estimates that decide when a stretch is traced and compiled.

Costs are counted in *heat*: compiling a graph costs the default hot threshold, whatever its size.
They go by counts and never by the clock, so a seeded run changes its programs at the same calls.
"""

from __future__ import annotations

import math

from treadle.compiler.graph import Graph, Node
from treadle.core.primitives import Contract, Reduce, View
from treadle.core.sizes import Polynomial, polynomial_of

# A stretch is traced, and then deferred, once it has this share of the hot threshold. Tracing
# costs a few runs in NumPy, whereas compiling costs hundreds.
TRACED_AT = 0.1
# Most paths that repeat at all go on for thousands of runs, so they are compiled early. A second
# size is usually a rare one, such as a last batch, and waits until it has really paid for that.
HEAT_IF_RESIZED = 0.25
ELEMENTS_PER_CALL = 20_000  # A cold call on this many elements takes twice as long as a small one.
ELEMENTS_PER_NODE = 2500  # Likewise, for a node in the interpreter.
PRODUCTS_PER_ELEMENT = 100  # NumPy's contractions are good, so compiling gains little on them.
NODES_PER_BUILD = 40  # Compiling even an empty graph takes as long as compiling this many nodes.

# In units of tracing one call, which takes about 80 microseconds.
GAIN_PER_CALL = 0.125  # What deferring a call saves.
# What a new set of sizes costs: for each call that joins its family, and once for the plan.
COST_OF_MEMBER, COST_OF_SIZED_PLAN = 0.3, 2
# What NumPy costs instead: for each node, and one unit for so much work (see below).
NUMPY_COST_OF_NODE, WORK_PER_NUMPY_COST = 0.1, 800_000

# Native *work* is counted in a contraction's products, of which a core makes 100 in a nanosecond.
WORK_PER_ELEMENT = 10  # For an element of anything but a contraction.
WORK_PER_HEAT_AND_NODE = 2_000_000  # Compiling a node takes about a millisecond.
NEGLIGIBLE_WORK = 300_000  # Spare capacity may add this much to a run.
OVERHEAD_OF_PADDED_RUN = 3_000_000  # The copies, and a compiled function's Python.

# Compiling a loop unrolled takes as long as this many runs of it rolled up lose.
RUNS_BEFORE_UNROLLING = 3000


def heat_of_run(graph: Graph) -> float:
    """What one run in the interpreter counts toward compiling. A small step's is about one."""
    elements = 0.0
    for node in graph.nodes:
        elements += _products(node) / PRODUCTS_PER_ELEMENT
        if node.operands and not isinstance(node.primitive, View):
            elements += max(node.type.size, node.operands[0].type.size)
    count = len(graph.nodes)
    return (count + elements / ELEMENTS_PER_NODE) / (count + NODES_PER_BUILD)


def native_work(graph: Graph) -> Polynomial:
    """The work of one native run, in the graph's symbolic sizes."""
    counts = [x.size * WORK_PER_ELEMENT for x in graph.inputs]
    for node in graph.nodes:
        if isinstance(node.primitive, Contract):
            counts.append(_products(node))
        elif node.operands and not isinstance(node.primitive, View):
            read = node.operands[0] if isinstance(node.primitive, Reduce) else node
            counts.append(read.type.size * WORK_PER_ELEMENT)
    counts += [node.type.size * WORK_PER_ELEMENT for node in graph.outputs]
    fixed = sum(count for count in counts if type(count) is int)
    return polynomial_of(sum([count for count in counts if type(count) is not int], fixed))


def heat_of_work(graph: Graph, work: float) -> float:
    """What this much needless work in a native run counts toward compiling the graph again."""
    return max(work, 0) / (WORK_PER_HEAT_AND_NODE * (len(graph.nodes) + NODES_PER_BUILD))


def _products(node: Node) -> int:
    """How many multiplications a contraction makes. Zero for any other node."""
    if not isinstance(node.primitive, Contract):
        return 0
    labels = node.primitive.left + node.primitive.right
    return math.prod(dict(zip(labels, node.operands[0].shape + node.operands[1].shape)).values())
