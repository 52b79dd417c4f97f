"""One call of a compiled function, as the recorder sees it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.compiler.capture.journal import CallJournal
from treadle.compiler.capture.plan import Plan
from treadle.compiler.capture.trie import Trie
from treadle.core.source import user_line
from treadle.core.state import tick

if TYPE_CHECKING:
    from treadle.compiler.arguments import Arguments
    from treadle.compiler.capture.recorder import Recorder
    from treadle.compiler.capture.stretch import Stretch

# Past any of these in one call, a function is taken to contain a whole training loop. The session
# then ends, and the rest of the call is recorded like undecorated code.
MAX_FLUSHES = 16
MAX_STEPS_OF_ONE_OPTIMIZER = 8
MAX_CALLS = 20_000


class Obstacle(NamedTuple):
    """Why later calls cannot skip the function's Python."""

    cause: str
    line: str

    def __str__(self) -> str:
        return f"{self.cause} at {self.line}" if self.line else self.cause


class Session:
    """The state of one call of a compiled function.

    While it lasts, every tensor call is recorded, and is traced when it is first seen.
    """

    def __init__(self, recorder: Recorder, trie: Trie, note_plan: Callable[[Plan], None]) -> None:
        self.recorder, self.trie, self.note_plan = recorder, trie, note_plan
        self.journal = CallJournal(recorder)
        self.began_at = tick()
        self.obstacle: Obstacle | None = None
        self.trusts_exposed = False  # Whether it is proved, so far, that NumPy changes nothing.
        self.checks_early = True  # Whether checks that need no parameter are made at their line.
        self.checks_all = False  # Whether even checks that need parameters are made at their line.
        self.flushes: float = 0
        self.optimizer_steps: Counter[int] = Counter()
        # If set, each plan runs as it would after this many runs, whatever has really run.
        self.earlier_runs: float | None = None
        self.on_size: Callable[[Session, int], None] | None = None  # See `Recorder.note_size`.

    @property
    def may_skip(self) -> bool:
        """Whether the call may yet be made again without its Python."""
        return self.trusts_exposed and self.obstacle is None

    @property
    def holds_a_loop(self) -> bool:
        """Whether the call has flushed or stepped so often that it must contain a whole loop."""
        steps = max(self.optimizer_steps.values(), default=0)
        return self.flushes > MAX_FLUSHES or steps > MAX_STEPS_OF_ONE_OPTIMIZER

    def run(self, function: Any, arguments: Arguments, args: Any, kwargs: Any) -> Any:
        """Calls the function. `args` and `kwargs` are the caller's own, with their arrays."""
        try:
            return function(*arguments.args, **arguments.kwargs)
        finally:
            arguments.pass_changes_back()

    def last_stretch(self) -> tuple[Stretch | None, Plan | None]:
        """What is still to run when the function has returned, and the plan for that."""
        stretch = self.recorder.stretch
        if not stretch.is_open or stretch.step is None or not stretch.step.depth:
            stretch.end("")
            return None, None
        return stretch, stretch.plan(buffered=self.journal.gradient_slots)

    def hinder(self, cause: str, line: str | None = None) -> None:
        """Notes a reason to run the Python. The first one is what `explain` shows."""
        if self.obstacle is None:
            self.obstacle = Obstacle(cause, user_line() if line is None else line)

    def before_flush(self, cause: str) -> None:
        """A hook, called when a stretch is about to end before the function has returned."""

    def before_running(self, stretch: Stretch, plan: Plan) -> None:
        """Called when the stretch is about to run this plan."""
        if self.earlier_runs is not None:
            plan.runner.appoint(self.earlier_runs)

    def pause(self) -> Callable[[], None]:
        """A hook, called before treadle does work of its own, such as tracing.

        It returns a function to call when that work is done.
        """
        return _nothing


def _nothing() -> None:
    pass
