"""Operations that every rank takes part in. Those on tensors work in compiled functions too.

A graph is pure, so the compiler may fold, merge, drop or reorder its nodes, and ranks whose graphs
differ would then disagree about their calls. So each collective reads an effect token, and
overwrites it from its result: that chain ends in a store, and pins every link in its place.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import treadle
from treadle import Tensor, no_grad
from treadle.core.devices import Device
from treadle.core.dispatch import apply
from treadle.core.execution import at_once
from treadle.core.primitives import Primitive, TensorType
from treadle.core.recording import is_compiling, note_effect, recorded
from treadle.core.stretch import finish_all
from treadle.distributed.world import World, current


class ReduceOp(enum.Enum):
    """How `all_reduce` and `reduce` combine the ranks' values. `AVG` is their mean."""

    SUM = "SUM"
    PRODUCT = "PROD"
    MIN = "MIN"
    MAX = "MAX"
    AVG = "AVG"


class Work:
    """What a call with `async_op` returns.

    The call has already finished, so `wait` does nothing.
    """

    def wait(self) -> bool:
        return True

    is_completed = wait


@dataclass(frozen=True)
class Collective(Primitive):
    """A primitive on a vector that all ranks evaluate together, as a call from Python to MPI."""

    has_effect = True

    def infer(self, x: TensorType, token: TensorType) -> TensorType:
        return x

    def evaluate(self, x: np.ndarray, token: np.ndarray) -> np.ndarray:
        result = np.empty(x.shape, x.dtype)
        self.fill(result, np.ascontiguousarray(x), token)
        return result

    def rehearse(self, result: np.ndarray, x: np.ndarray, token: np.ndarray) -> None:
        np.copyto(result, x)


@dataclass(frozen=True)
class AllReduce(Collective):
    operation: str  # MPI's name for it.

    def fill(self, result: np.ndarray, x: np.ndarray, token: np.ndarray) -> None:
        world = current()
        world.call("Allreduce", x, result, getattr(world.mpi, self.operation))


@dataclass(frozen=True)
class Broadcast(Collective):
    source: int

    def fill(self, result: np.ndarray, x: np.ndarray, token: np.ndarray) -> None:
        np.copyto(result, x)
        current().call("Bcast", result, self.source)


_tokens: dict[bool, Tensor] = {}  # For the CPU and the GPU, by `is_cuda`.


def _together(collective: Collective, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Applies a collective to each tensor, with one MPI call for each dtype and device."""
    tokens = {}
    for tensor in tensors:
        if tensor.is_cuda not in _tokens:
            _tokens[tensor.is_cuda] = _new_token(tensor.device)
        tokens[tensor.is_cuda] = _tokens[tensor.is_cuda]
    return _in_order(list(tensors), collective, tokens.get(False), tokens.get(True))


def _new_token(device: Device) -> Tensor:
    return at_once(treadle.zeros, (), dtype=treadle.float64, device=device)


@recorded()
@no_grad()
def _in_order(tensors: list[Tensor], collective: Collective, *tokens: Any) -> list[Tensor]:
    results = list(tensors)
    kinds = [(tensor.dtype, tensor.is_cuda) for tensor in tensors]
    for kind in dict.fromkeys(kinds):
        chosen = {i: tensor.flatten() for i, tensor in enumerate(tensors) if kinds[i] == kind}
        whole, token = treadle.cat(list(chosen.values())), tokens[kind[1]]
        if len(whole):
            wide = whole.float() if whole.dtype is treadle.bfloat16 else whole  # MPI lacks it.
            whole = apply(collective, wide, token).to(whole.dtype)
            token.copy_(whole[0])
        for i, part in zip(chosen, whole.split(list(map(len, chosen.values())))):
            results[i] = part.view(tensors[i].shape)
    return results


def summed(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each tensor's sum over the ranks."""
    return _together(AllReduce("SUM"), tensors)


@no_grad()
def broadcast_all(tensors: Iterable[Tensor]) -> None:
    """Gives every rank the values that rank 0 has in a model's tensors."""
    tensors = list(map(_without_repeats, tensors))
    for tensor, received in zip(tensors, _together(Broadcast(0), tensors)):
        # A write that changes nothing would still spoil the graphs that have saved the tensor.
        if is_compiling() or not treadle.equal(tensor, received):
            tensor.copy_(received)


def _without_repeats(tensor: Tensor) -> Tensor:
    """A view that can be written to: an expanded tensor's repeated axes are cut to length 1."""
    if 0 not in (strides := tensor.stride()):
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in strides)]


@no_grad()
def all_reduce(
    tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: None = None, async_op: bool = False
) -> Work | None:
    """Combines `tensor` over all ranks, element by element, and writes the result to each."""
    if not isinstance(op, ReduceOp):
        raise TypeError(f"all_reduce: op must be a ReduceOp, got {op!r}")
    is_mean = op is ReduceOp.AVG
    if is_mean and not tensor.is_floating_point():
        raise TypeError(f"all_reduce: cannot store an average in {tensor.dtype}")
    values = tensor.int() if tensor.dtype is treadle.bool else tensor
    (result,) = _together(AllReduce("SUM" if is_mean else op.value), [values])
    tensor.copy_(result / current().size if is_mean else result)
    return Work() if async_op else None


def reduce(
    tensor: Tensor,
    dst: int,
    op: ReduceOp = ReduceOp.SUM,
    group: None = None,
    async_op: bool = False,
) -> Work | None:
    """As `all_reduce`, but only the tensor of rank `dst` changes."""
    is_changed = _checked_rank("reduce", dst) == current().rank
    return all_reduce(tensor if is_changed else tensor.detach().clone(), op, group, async_op)


@no_grad()
def broadcast(tensor: Tensor, src: int, group: None = None, async_op: bool = False) -> Work | None:
    """Overwrites `tensor` with that of rank `src`."""
    (received,) = _together(Broadcast(_checked_rank("broadcast", src)), [tensor])
    tensor.copy_(received)
    return Work() if async_op else None


@no_grad()
def all_gather(
    tensor_list: Sequence[Tensor], tensor: Tensor, group: None = None, async_op: bool = False
) -> Work | None:
    """Overwrites `tensor_list[rank]` with that rank's `tensor`."""
    _check_length("all_gather", tensor_list)
    tensor_list[current().rank].copy_(tensor)
    for rank, target in enumerate(tensor_list):
        broadcast(target, rank)
    return Work() if async_op else None


# These involve Python's objects or its timing, so they run at once.


def barrier(
    group: None = None, async_op: bool = False, device_ids: Sequence[int] | None = None
) -> Work | None:
    """Returns when every rank has called it."""
    _eager_world("barrier").call("Barrier")
    return Work() if async_op else None


def broadcast_object_list(object_list: list[Any], src: int = 0, group: None = None) -> None:
    """Overwrites the entries of `object_list` with those of rank `src`. They must pickle."""
    source = _checked_rank("broadcast_object_list", src)
    object_list[:] = _eager_world("broadcast_object_list").call("bcast", object_list, source)


def all_gather_object(object_list: list[Any], obj: Any, group: None = None) -> None:
    """Overwrites `object_list[rank]` with that rank's `obj`, which must pickle."""
    _check_length("all_gather_object", object_list)
    object_list[:] = _eager_world("all_gather_object").call("allgather", obj)


def start_alike(tensors: Sequence[Tensor]) -> None:
    """Gives every rank the values of rank 0, after checking that they have the same shapes."""
    layouts: list[Any] = [None] * current().size
    all_gather_object(layouts, [f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors])
    for rank, layout in enumerate(layouts):
        if layout != layouts[0]:
            raise RuntimeError(f"the model on rank {rank} has {layout}, and on rank 0 {layouts[0]}")
    broadcast_all(tensors)


def _eager_world(call: str) -> World:
    """The world, after the collectives that were recorded earlier have taken place."""
    note_effect(f"{call}()")
    finish_all(f"{call}()")
    return current()


def _checked_rank(call: str, rank: int) -> int:
    if rank not in range(current().size):
        raise ValueError(f"{call}: there is no rank {rank!r} in a job of {current().size}")
    return rank


def _check_length(call: str, places: Sequence[Any]) -> None:
    if len(places) != current().size:
        raise ValueError(f"{call}: expected a list of {current().size} entries, got {len(places)}")
