"""Turns treadle's autograd graph into part of PyTorch's, for a call that only PyTorch can make.

Each tensor that the program still holds gets a node of its own, so hooks, `retain_grad` and
`autograd.grad` find what they would have found. The other way, a tensor with a PyTorch `grad_fn`
is a leaf of treadle's graph: see `mirrors`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from treadle.compiler.capture.gradients import StretchBackward
from treadle.core.backward import Arrival, Edge, in_recorded_order, pull_to
from treadle.core.dispatch import base_of, needs_grad
from treadle.core.grad_mode import recording
from treadle.core.joint import Outlet
from treadle.core.sparse import SparseRows
from treadle.core.state import Backward, saved_by, tick, wrap
from treadle.core.stretch import finish_all
from treadle.core.tensor import Tensor
from treadle.pytorch import memory, mirrors
from treadle.pytorch.standing import standings

Ends = dict[int, tuple[Edge, torch.Tensor]]  # Where PyTorch's graph takes over, by `id`.

_storage_key = torch._C._storage_id  # type: ignore[attr-defined]
_ANCHOR = torch.zeros((), requires_grad=True)  # For a result whose leaves have all been dropped.


class _Crossing:
    """One hand-over. It counts against each leaf that a gradient then reaches through it."""

    def __init__(self, cause: str | None) -> None:
        self.cause = cause
        self._counted: set[int] = set()

    def count(self, real: torch.Tensor) -> None:
        standing = standings.get(id(real))
        if self.cause is not None and standing is not None and id(real) not in self._counted:
            self._counted.add(id(real))
            standing.strike(f"a model whose gradients pass through {self.cause}")


class Treadle(torch.autograd.Function):
    """PyTorch's node for the part of treadle's graph between a tensor and some `ends`."""

    @staticmethod
    def forward(ctx: Any, part: tuple[Any, ...], *inputs: torch.Tensor) -> torch.Tensor:
        result, ctx.root, ctx.ends, ctx.crossing = part
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if ctx.root is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved tensors "
                "were freed; pass retain_graph=True to the first call"
            )
        with memory.unseen():
            for _, real in ctx.ends.values():
                ctx.crossing.count(real)
            saves = _follow_saved(ctx.root, ctx.ends)
            grads = [None] * len(ctx.ends) if grad is None else _pull(ctx.root, ctx.ends, grad)
        if saves and not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.root = ctx.ends = None
        return None, None, *grads


def hand_over(
    values: Sequence[Tensor], cause: str | None, known: Ends | None = None
) -> list[torch.Tensor]:
    """PyTorch tensors with the memory and the gradients of `values`, which all require grad.

    `cause` is the call that needs them, or None if that says nothing against the model.
    """
    finish_all(cause or "the return")
    wanted = {id(value): value for value in values if needs_grad(value)}
    sharers = Counter(id(value._storage) for value in wanted.values())
    for value in values:  # Views of one tensor must stay so, in case one of them is changed.
        if sharers[id(value._storage)] > 1 and (base := base_of(value))._grad_fn is not None:
            wanted[id(base)] = base
    nodes = {key: value._grad_fn for key, value in wanted.items() if value._grad_fn is not None}
    for node in nodes.values() if len(nodes) > 1 else ():
        if isinstance(node, Outlet) and isinstance(joint := node.joint, StretchBackward):
            joint.prepare(is_detailed=node.position in joint.template.interior)

    ends, crossing, reals = dict(known or {}), _Crossing(cause), {}
    with (
        temporarily_clear_interpreter_stack(),  # The tensors were made outside any transform.
        torch._C._InferenceMode(False),
        torch.enable_grad(),
    ):
        for key in sorted(nodes, key=lambda key: nodes[key].recorded_at):
            reals[key] = _export(wanted[key], nodes[key], ends, crossing)
            ends[id(nodes[key])] = nodes[key], reals[key]
    return [reals[id(x)] if id(x) in reals else ends[id(x)][1] for x in values]


def _export(value: Tensor, root: Backward, known: Ends, crossing: _Crossing) -> torch.Tensor:
    ends: Ends = {}
    for node in in_recorded_order(
        [root], known.keys() - {id(root)} if id(root) in known else known
    ):
        for edge in node.edges:
            if id(edge) in known:
                ends[id(edge)] = known[id(edge)]
            elif type(edge) is mirrors.Mirror and (real := edge.target()) is not None:
                ends[id(edge)] = edge, real
    result, inputs = memory.lend(value, crossing.cause or ""), [x for _, x in ends.values()]
    is_view = value._base is not None and len(inputs) == 1
    if is_view and _storage_key(inputs[0]) == _storage_key(result):
        return inputs[0].as_strided(result.shape, result.stride(), result.storage_offset())
    return Treadle.apply(
        (result, root, ends, crossing), _ANCHOR.detach() if inputs else _ANCHOR, *inputs
    )  # type: ignore[no-untyped-call]


def _follow_saved(root: Backward, ends: Ends) -> bool:
    """Notes PyTorch's edits to the tensors that the graph saved. Returns whether there are any."""
    mirrors.follow_all(counts=False)
    saves = False
    for node in in_recorded_order([root], ends):
        if isinstance(node, StretchBackward):
            saved = [value for value in node.values if value is not None]
        else:
            saved = [x for pullback in node.pullbacks or () for x in saved_by(pullback)]
        for tensor in saved:
            saves |= bool(tensor.shape)
            lent = tensor._storage.is_exposed
            if type(lent) is memory.Lent and lent.alias._version != lent.version:
                lent.version, tensor._storage.edited_at = lent.alias._version, tick()
    return saves


def _unbatched(grad: Any) -> tuple[Any, Callable[[Any], Any]] | None:
    """Under `vmap` or `is_grads_batched`: the gradients in the batch, and how to make one again."""
    owner: Any = torch._C._functorch
    if owner.is_batchedtensor(grad):
        level = owner.maybe_get_level(grad)
    elif owner.is_legacy_batchedtensor(grad):
        owner, level = torch, torch._C._vmapmode_increment_nesting() - 1
        torch._C._vmapmode_decrement_nesting()
    else:
        return None
    return owner._remove_batch_dim(grad, level, 1, 0), lambda x: owner._add_batch_dim(x, 0, level)


def _pull(root: Backward, ends: Ends, grad: torch.Tensor) -> list[torch.Tensor | None]:
    if (batch := _unbatched(grad)) is not None:
        rows, rebatch = batch
        columns = zip(*(_pull(root, ends, row) for row in rows))
        return [None if x[0] is None else rebatch(torch.stack(x)) for x in columns]
    seed = wrap(grad.detach().clone(memory_format=torch.contiguous_format).numpy())
    creates_graph = torch.is_grad_enabled()
    seed._requires_grad = creates_graph and grad.requires_grad
    with recording(creates_graph):
        # Other nodes may stand for a part of the same graph, so nothing is released.
        found = pull_to([edge for edge, _ in ends.values()], [Arrival(root, seed, False)], True)
        found = [x.to_dense() if isinstance(x, SparseRows) else x for x in found]
    tracked = [x for x in found if x is not None and needs_grad(x)]
    known = ends | {id(seed): (seed, grad)}
    reals = dict(zip(map(id, tracked), hand_over(tracked, None, known))) if tracked else {}
    return [
        None if x is None else reals[id(x)] if id(x) in reals else memory.lend(x, "backward()")
        for x in found
    ]
