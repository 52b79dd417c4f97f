"""Remembers what deferred calls did at once, so that a failure can take it back.

Values wait for the flush, but `.grad`, `requires_grad` and the clock of writes change when a call
is recorded. A journal is kept only while something may yet fail: within a compiled function, and
after a check whose operands are pending.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from treadle.compiler.capture.placeholders import Placeholder
from treadle.core.execution import at_once
from treadle.core.optimizers import Optimizing, Rule, list_work
from treadle.core.state import is_tensor

if TYPE_CHECKING:
    from treadle.compiler.capture.recorder import Recorder
    from treadle.core.tensor import Tensor


class Journal:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.is_kept = False  # Whether even what has run will be taken back.
        # The tensors whose `.grad` has been assigned, by `id`.
        self.assigned: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._undoing: list[tuple[int, Callable[[], object]]] = []  # With the calls made by then.

    def remember(self, owner: object, *names: str) -> None:
        """Call this before assigning to these attributes."""
        for name in names:
            self._add(functools.partial(setattr, owner, name, getattr(owner, name)))

    def undo(self, from_call: int = 0) -> None:
        """Takes back what was done by call number `from_call` of the stretch, and since."""
        while self._undoing and self._undoing[-1][0] >= from_call:
            self._undoing.pop()[1]()

    def forget(self) -> None:
        """The stretch has run, so what it did stays."""
        if not self.is_kept:
            self._undoing.clear()

    def gradient_slots(self) -> list[int]:
        """The slots of the pending results that are now some tensor's `.grad`."""
        grads = (tensor._grad for tensor in self.assigned.values())
        return [x._slot for x in grads if is_tensor(x) and x._stretch is self._recorder.stretch]

    def _add(self, undo: Callable[[], object]) -> None:
        stretch = self._recorder.stretch
        self._undoing.append((stretch.step.depth if stretch.is_deferred else 0, undo))  # type: ignore[union-attr]

    # What core reports. A compiled function's journal also passes it on to the guards.

    def note_read(self, tensor: Tensor) -> None:
        """`tensor.grad` is being read."""

    def note_assignment(self, tensor: Tensor) -> None:
        """`tensor.grad` is about to be assigned."""
        if self.assigned.get(id(tensor)) is not tensor:
            self.assigned[id(tensor)] = tensor
        old: Any = tensor._grad
        values = old.rows if isinstance(old, tuple) else old  # type: ignore[attr-defined]
        if type(tensor._data) is Placeholder:
            return
        if values is not None and type(values._data) is Placeholder:
            old = None  # Holding a pending gradient would make the program store it.
        self._add(functools.partial(setattr, tensor, "_grad", old))

    def note_hook(self, tensor: Tensor) -> None:
        """A hook is about to be added to the tensor."""

    def note_parameters(self, optimizer: Optimizing, are_shown: bool = False) -> None:
        """The optimizer's lists of parameters are being read, perhaps to show to users' code."""

    def note_step(self, optimizer: Optimizing, rule: Rule) -> list[Any]:
        """The optimizer is about to step. Returns its work, for which it may make state."""
        state = optimizer.state
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter not in state:
                    self._add(functools.partial(state.pop, parameter, None))
        return at_once(list_work, optimizer, rule)
