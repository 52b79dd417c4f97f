"""The autograd node of an operation that has several results and finds all its gradients at once.

Each result's `grad_fn` is an `Outlet`. The outlets lead to one `Joint`, which the backward loop
visits after them, with whatever gradients they received.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from treadle.core import anomaly
from treadle.core.dispatch import needs_grad, set_grad_fn
from treadle.core.execution import context
from treadle.core.state import Backward

if TYPE_CHECKING:
    from treadle.core.state import Data, Hooks
    from treadle.core.tensor import Tensor

# From the gradients that arrived, by the position of their result, to one gradient per operand.
JointPullback: TypeAlias = "Callable[[Joint, dict[int, Tensor]], Sequence[Tensor | None]]"
TakeTotal: TypeAlias = "Callable[[Any], Tensor | None]"


class Joint(Backward):
    __slots__ = ("differentiated", "pullback")

    gives_private_gradients = False  # Whether nothing else holds those that `pullback` returns.
    hides_nodes = False  # Whether it stands for a graph, in which its results depend on each other.

    def __init__(
        self,
        operation: object,
        operands: Sequence[Tensor],
        results: Sequence[Tensor],
        pullback: JointPullback,
    ) -> None:
        """There must be at least one result. `attach` then gives each its `grad_fn`."""
        if (recorder := context.recorder) is not None:
            recorder.seal()
        self.differentiated = [i for i, operand in enumerate(operands) if needs_grad(operand)]
        edges = [operands[i]._grad_fn or operands[i] for i in self.differentiated]
        super().__init__(operation, results[0]._data, edges, ())
        self.pullback: JointPullback | None = pullback
        if context.detects_anomalies:
            self.origin = anomaly.origin_of(results, operands)

    def attach(self, position: int, result: Tensor) -> Tensor:
        """An alias of `result` whose gradient arrives here as number `position`."""
        alias = result.detach()
        set_grad_fn(alias, Outlet(self, position, result._data))
        return alias

    def note_hooks(self, position: int, hooks: Hooks) -> None:
        """The result at this position has been given hooks."""

    def prepare(self, is_detailed: bool) -> None:
        """Called before a backward pass, which `is_detailed` if it has targets or makes a graph."""

    def pull(self, grads: dict[int, Tensor], keep: bool, take: TakeTotal) -> list[Tensor | None]:
        """The gradient, if any, along each edge. `keep` is `retain_graph`.

        It may `take` what has arrived at an edge so far, and must then add that to its own.
        """
        assert self.pullback is not None
        pulled = self.pullback(self, grads)
        return [pulled[i] for i in self.differentiated]

    def likeness(self, grads: dict[int, Tensor]) -> Hashable | None:
        """A key that it shares with the nodes that it may be pulled together with, if any.

        Such nodes have the same edges, all of them leaves, and run none of the user's code.
        """
        return None

    def pull_together(
        self, group: list[tuple[Any, dict[int, Tensor]]], keep: bool
    ) -> list[Tensor | None] | None:
        """The sums of what `pull` gives for these like nodes, or None if each must go alone."""
        return None

    def release(self) -> None:
        self.pullbacks = self.pullback = None


class Outlet(Backward):
    __slots__ = ("joint", "position")

    def __init__(self, joint: Joint, position: int, result: Data) -> None:
        super().__init__(joint.operation, result, [joint], ())
        self.joint: Joint | None = joint  # None once it has become an ordinary node.
        self.position = position
