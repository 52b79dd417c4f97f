"""An undo log of the side effects that deferred calls have before their values are computed.

Values wait for the flush, but `.grad`, `requires_grad` and the clock of writes change when a call
is recorded. A journal is kept only while something may yet fail: within a compiled function, and
after a check whose operands are pending.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any
from weakref import ref

from treadle.compiler.capture.placeholders import Placeholder
from treadle.core.execution import at_once
from treadle.core.optimizers import Optimizing, Rule, list_work
from treadle.core.state import Storage, is_tensor

if TYPE_CHECKING:
    from treadle.compiler.capture.recorder import Recorder
    from treadle.core.tensor import Tensor


class Journal:
    """The changes that the current stretch has made, each with a way to undo it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # How many calls the stretch had made, then a function that undoes the change, and its
        # three arguments.
        self._changes: list[tuple[int, Callable[..., object], Any, Any, Any]] = []

    def remember(self, owner: object, name: str) -> None:
        """Saves an attribute's value, for undoing. Call this before assigning to it."""
        self._changes.append((self._calls_so_far(), setattr, owner, name, getattr(owner, name)))

    def note_writes(self, storages: Sequence[Storage], versions: Sequence[Any], call: int) -> None:
        """Saves the storages' `written_at` and the versions' `edited_at`, which `call` will set."""
        self._changes += (
            (call, _set_times, storages, [x.written_at for x in storages], "written_at"),
            (call, _set_times, versions, [x.edited_at for x in versions], "edited_at"),
        )

    def undo(self, from_call: int = 0) -> None:
        """Takes back what was done by call number `from_call` of the stretch, and since."""
        while self._changes and self._changes[-1][0] >= from_call:
            _, function, *arguments = self._changes.pop()
            function(*arguments)

    def forget(self) -> None:
        """Drops the saved changes, once the stretch has run and they are final."""
        self._changes.clear()

    def _calls_so_far(self) -> int:
        stretch = self._recorder.stretch
        return stretch.step.depth if stretch.is_deferred else 0  # type: ignore[union-attr]

    # `core` calls these as things happen. The empty ones change nothing that needs undoing, and
    # are for the subclass in `guards/proof.py`, which reports them to the proof.

    def note_read(self, tensor: Tensor) -> None:
        """`tensor.grad` is being read."""

    def note_assignments(self, tensors: Sequence[Tensor]) -> None:
        """Saves the `.grad` of each tensor, which is about to be assigned."""
        older = [tensor for tensor in tensors if type(tensor._data) is not Placeholder]
        grads = [None if x._grad is None or _is_pending(x._grad) else x._grad for x in older]
        self._changes.append((self._calls_so_far(), _set_grads, older, grads, None))

    def note_hook(self, tensor: Tensor) -> None:
        """A hook is about to be added to the tensor."""

    def note_parameters(self, optimizer: Optimizing, are_shown: bool = False) -> None:
        """The optimizer's lists of parameters are being read, perhaps to show to users' code."""

    def note_step(self, optimizer: Optimizing, rule: Rule) -> list[Any]:
        """Lists the work of an optimizer's step, and notes any state that this makes for it."""
        state, count = optimizer.state, len(optimizer.state)
        work = at_once(list_work, optimizer, rule)
        for parameter in list(state)[count:] if len(state) > count else ():
            self._changes.append((self._calls_so_far(), dict.pop, state, parameter, None))
        return work


class CallJournal(Journal):
    """The journal of one call of a compiled function. It also tracks which `.grad`s were set."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.is_kept = False  # Whether changes can be undone even after a flush, for `explain`.
        # The tensors whose `.grad` has been assigned, by `id`.
        self._assigned: dict[int, ref[Tensor]] = {}

    @property
    def assigned(self) -> dict[int, Tensor]:
        """The living tensors whose `.grad` has been assigned, by `id`."""
        return {key: x for key, weak in self._assigned.items() if (x := weak()) is not None}

    def has_assigned(self, key: int) -> bool:
        """Whether the tensor with this `id` is alive, and has had its `.grad` assigned."""
        return key in self._assigned and self._assigned[key]() is not None

    def forget(self) -> None:
        """Drops the saved changes, unless the journal `is_kept`."""
        if not self.is_kept:
            super().forget()

    def gradient_slots(self) -> list[int]:
        """The slots of the pending results that are now some tensor's `.grad`."""
        grads = (tensor._grad for tensor in self.assigned.values())
        return [x._slot for x in grads if is_tensor(x) and x._stretch is self._recorder.stretch]

    def note_assignments(self, tensors: Sequence[Tensor]) -> None:
        """Saves the `.grad` of each tensor, and adds the tensor to `assigned`."""
        super().note_assignments(tensors)
        self._assigned.update(zip(map(id, tensors), map(ref, tensors)))


def _is_pending(grad: Any) -> bool:
    """Whether a gradient, dense or sparse, has yet to be computed.

    The journal does not save such a one, since holding it would make the program store it.
    """
    return type((grad if is_tensor(grad) else grad.rows)._data) is Placeholder


def _set_times(owners: Sequence[object], times: Sequence[int], name: str) -> None:
    for owner, time in zip(owners, times):
        setattr(owner, name, time)


def _set_grads(tensors: Sequence[Tensor], grads: Sequence[Any], _: None) -> None:
    for tensor, grad in zip(tensors, grads):
        tensor._grad = grad
