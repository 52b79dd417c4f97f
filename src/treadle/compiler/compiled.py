"""`treadle.compile`, and the function that it returns."""

from __future__ import annotations

import copy
import functools
import threading
import types
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

from treadle.compiler import foreign
from treadle.compiler.arguments import Arguments
from treadle.compiler.capture.plan import Plan
from treadle.compiler.capture.recorder import Recorder
from treadle.compiler.capture.session import Obstacle, Session
from treadle.compiler.capture.trie import Trie
from treadle.compiler.graph.simplify import Rule
from treadle.compiler.guards.miss import FAILED, Miss
from treadle.compiler.guards.proof import Proof
from treadle.compiler.guards.replay import Replay, Writer
from treadle.core import settings
from treadle.core.execution import context
from treadle.core.source import warn_user
from treadle.core.stretch import LOCK
from treadle.core.threads import after_fork

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# Later recordings, and those of another one at new sizes, are compiled once they are hot.
COMPILED_AT_ONCE = 16
MAX_RECORDINGS = 128  # After so many, it is run like undecorated code.
MAX_REPLAYS = 64
RETRACES_BEFORE_WARNING = 8

# After this many proofs in a row that led to no skipped call, proofs become ever rarer.
FRUITLESS_PROOFS = 3
MOST_CALLS_BETWEEN_PROOFS = 1024

_NEVER_CALLED = Miss("it took a new path")


class RetraceWarning(UserWarning):
    """A compiled function keeps making new recordings, each of which has to be compiled."""


def _no_replay(args: object, kwargs: object) -> Miss:
    return _NEVER_CALLED


class Compiled(Generic[Parameters, Result]):
    """What `treadle.compile` makes of a function: its tensor calls run as native code.

    `trace_count` is how many distinct recordings it has made.
    """

    __wrapped__: Callable[Parameters, Result]

    def __init__(
        self,
        function: Callable[Parameters, Result],
        fullgraph: bool = False,
        dynamic: bool | None = None,
        rewrites: Sequence[Rule] = (),
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.trace_count = 0
        self._fullgraph, self._dynamic, self._rewrites = fullgraph, dynamic, tuple(rewrites)
        self._lock = threading.RLock()
        self._latest: Callable[[Any, Any], Any] = _no_replay
        self._replays: list[Replay] = []  # The most recently used comes first.
        self._trie = Trie(None)
        self._new_plans: list[Plan] = []
        self._causes: Counter[str] = Counter()
        self._is_loop = False
        self._adapted: foreign.Adapted | None = None  # Set if it works on real PyTorch objects.
        self._fruitless = self._calls_until_proof = 0
        _ALL.add(self)

    def __call__(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        recorder: Any = context.recorder
        if recorder is None or recorder.records_all:  # It becomes part of the caller's record.
            return self._call_plainly(args, kwargs)
        if recorder.stretch.is_open:
            recorder.stretch.end("a compiled function")
        result = self._latest(args, kwargs)
        return self._after_miss(result, recorder, args, kwargs) if type(result) is Miss else result

    def explain(self, /, *args: Any, **kwargs: Any) -> Any:
        """How a call with these arguments is compiled, and whether it skips the Python. Print it.

        The Python runs, but tensors and generators are left as they were. A function of real
        PyTorch objects is not run: the report is of its calls so far.
        """
        from treadle.compiler.explaining import explain

        if (adapted := self._adapt(args, kwargs)) is not None:
            return adapted.report
        return explain(self.__wrapped__, args, kwargs, self._rewrites)

    def profile(self, /, *args: Any, **kwargs: Any) -> Any:
        """Where a call with these arguments spends its time. Print it.

        The Python runs, but tensors and generators are left as they were.
        """
        from treadle.compiler.explaining import profile

        if self._adapt(args, kwargs) is not None:
            raise NotImplementedError("profile: this works on PyTorch's tensors; try explain()")
        return profile(self.__wrapped__, args, kwargs, self._rewrites)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> Any:
        """A copy starts without recordings, and a decorated function is pickled by name."""
        if isinstance(self.__wrapped__, types.FunctionType):
            name = self.__wrapped__.__qualname__
            if self.__wrapped__.__globals__.get(name) is self:
                return name
        return Compiled, (self.__wrapped__, self._fullgraph, self._dynamic, self._rewrites)

    def __repr__(self) -> str:
        return f"<compiled {self.__wrapped__!r}>"

    def _warn_of_unused_rewrites(self, cause: str) -> None:
        if self._rewrites:
            warn_user(f"the rewrites of {self._name} are not applied, because {cause}")

    def _call_plainly(self, args: Any, kwargs: Any) -> Any:
        self._warn_of_unused_rewrites("it runs as a part of the code that calls it")
        if self._adapted is not None:
            return self.__wrapped__(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        try:
            return self.__wrapped__(*arguments.args, **arguments.kwargs)
        finally:
            arguments.pass_changes_back()

    def _adapt(self, args: Any, kwargs: Any) -> foreign.Adapted | None:
        self._adapted = self._adapted or foreign.adapt(self.__wrapped__, args, kwargs)
        return self._adapted

    def _after_miss(self, miss: Miss, recorder: Recorder, args: Any, kwargs: Any) -> Any:
        with self._lock:
            if adapted := self._adapted or (not self.trace_count and self._adapt(args, kwargs)):
                self._refuse(Obstacle("its use of real PyTorch objects", ""))
                self._warn_of_unused_rewrites("it works on real PyTorch objects")
                return adapted(args, kwargs)
            for replay in () if miss is FAILED else list(self._replays):
                if replay.call is not self._latest or miss is _NEVER_CALLED:
                    if type(result := replay.call(args, kwargs)) is not Miss:
                        self._promote(replay)
                        return result
                    if result is FAILED or result.progress > miss.progress:
                        miss = result  # The nearest says why.
            if self._is_loop:
                return self._call_plainly(args, kwargs)
            return self._run_python(miss, recorder, args, kwargs)

    def _new_session(self, recorder: Recorder, miss: Miss, args: Any) -> Session:
        if not self._trie.serves(settings.version[0]):
            is_static = self._dynamic is False
            has_families = not (is_static or self._fullgraph)
            self._trie = Trie(settings.version[0], is_static, self._rewrites, has_families)
        self._calls_until_proof -= 1
        proves = miss is not FAILED and (self._calls_until_proof <= 0 or self._fullgraph)
        session = (Proof if proves else Session)(recorder, self._trie, self._note_plan)
        session.checks_all = miss is FAILED  # So that its own `except` sees the error.
        return session

    def _run_python(self, miss: Miss, recorder: Recorder, args: Any, kwargs: Any) -> Any:
        arguments, session = Arguments(args, kwargs), self._new_session(recorder, miss, args)
        recorder.enter_session(session)
        try:
            result = session.run(self.__wrapped__, arguments, args, kwargs)
            if recorder.session is None:  # It holds a loop, which has gone on as eager code.
                self._is_loop = not self._fullgraph
                self._refuse(session.obstacle)
                self._warn_of_unused_rewrites("it holds a whole training loop")
                return result
            with LOCK:
                self._conclude(session, result, miss)
            return result
        except BaseException:
            if recorder.session is session:
                recorder.abandon()
            raise
        finally:
            recorder.leave_session()
            self._new_plans.clear()

    def _conclude(self, session: Session, result: Any, miss: Miss) -> None:
        """Runs what the call recorded, and keeps a replay of it if that has been proved."""
        stretch, plan = session.last_stretch()
        writer = None
        if isinstance(session, Proof):
            writer = Writer(session, plan)
            session.attempt(writer.describe, stretch, result)
            self._refuse(session.obstacle)
        self._count_recordings(miss)
        if isinstance(session, Proof):
            self._note_proof(session, plan, miss)
        if stretch is not None and plan is not None:
            stretch.finish(plan, is_all_or_nothing=True)
        if writer is not None and session.obstacle is None and not _is_cold(plan):
            replay = writer.finish(self._lock)
            replay.table.on_death.append(
                functools.partial(_drop, weakref.ref(self), id(replay.table))
            )
            self._promote(replay)

    def _refuse(self, obstacle: Obstacle | None) -> None:
        if self._fullgraph and obstacle is not None:
            raise RuntimeError(
                f"compile(fullgraph=True): {self._name} must run its Python on every call, because "
                f"of {obstacle}"
            )

    def _note_plan(self, plan: Plan) -> None:
        """Otherwise it is compiled once the call has shown that it is not a long loop."""
        if self._dynamic is False:
            plan.runner.is_native = True
            plan.runner.unroll()
        self._new_plans.append(plan)

    def _count_recordings(self, miss: Miss) -> None:
        if not self._new_plans and self.trace_count:
            return
        self.trace_count += 1
        always = self._fullgraph or self._dynamic is False
        for plan in self._new_plans:
            if always or (self.trace_count <= COMPILED_AT_ONCE and not plan.is_resized):
                plan.runner.is_native = True
        self._is_loop = self.trace_count >= MAX_RECORDINGS and not always
        self._causes[miss.cause] += 1
        if self._causes[miss.cause] == RETRACES_BEFORE_WARNING:
            warn_user(
                f"{self._name} has made {RETRACES_BEFORE_WARNING} recordings because {miss.cause}; "
                "the values in tensors, and floats, can change without a new one",
                RetraceWarning,
            )

    def _note_proof(self, proof: Proof, plan: Plan | None, miss: Miss) -> None:
        """A proof takes as long as many calls, so one that keeps being of no use is put off."""
        unused = [x for x in self._replays if x.plan is plan and not x.table.was_used]
        if proof.obstacle is None and not unused and not _is_cold(plan):
            self._fruitless = 0
            return
        for replay in unused:
            _drop(weakref.ref(self), id(replay.table))
        self._fruitless += 1
        if (excess := self._fruitless - FRUITLESS_PROOFS) >= 0:
            line = proof.line_of(miss.cause.removesuffix(" changed"))
            self._refuse(
                Obstacle(f"{miss.cause.removesuffix(' changed')}, which keeps changing", line)
            )
            self._calls_until_proof = min(4 ** (min(excess, 8) + 2), MOST_CALLS_BETWEEN_PROOFS)

    def _promote(self, first: Replay) -> None:
        others = [replay for replay in self._replays if replay is not first]
        self._replays, self._latest = [first, *others[: MAX_REPLAYS - 1]], first.call

    def _forget_replays(self) -> None:
        self._replays, self._latest = [], _no_replay

    @property
    def _name(self) -> str:
        return getattr(self, "__name__", type(self.__wrapped__).__name__)


def _is_cold(plan: Plan | None) -> bool:
    return plan is not None and not plan.is_empty and not plan.runner.is_native


def _drop(owner: weakref.ref[Compiled[..., Any]], table: int) -> None:
    """Forgets the replay with this table, and so lets go of its arrays."""
    if (compiled := owner()) is not None:
        compiled._replays = replays = [x for x in compiled._replays if id(x.table) != table]
        compiled._latest = replays[0].call if replays else _no_replay


_ALL: weakref.WeakSet[Compiled[..., Any]] = weakref.WeakSet()


def _release_locks() -> None:
    """A forked child has none of the threads that were in the middle of a call."""
    for compiled in _ALL:
        if compiled._lock.acquire(blocking=False):
            compiled._lock.release()
        else:
            compiled._lock._at_fork_reinit()  # type: ignore[attr-defined]


after_fork(_release_locks)


class _Method(functools.partial[Any]):
    """A compiled function of a class, bound to an instance."""

    func: Compiled[..., Any]

    def explain(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func.explain(*self.args, *args, **kwargs)

    def profile(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func.profile(*self.args, *args, **kwargs)


_HOOKS = (
    "register_forward_hook",
    "register_forward_pre_hook",
    "register_full_backward_hook",
    "register_full_backward_pre_hook",
)


class _HookOfTwin:
    """Gives a hook the twin that it was registered on, although the original module runs it."""

    def __init__(self, hook: Callable[..., Any], twin: object = None) -> None:
        self.__wrapped__, self._twin = hook, None if twin is None else weakref.ref(twin)

    def __call__(self, module: object, *args: Any) -> Any:
        twin = self._twin and self._twin()
        is_twin = twin is not None and vars(twin) is vars(module)
        return self.__wrapped__(twin if is_twin else module, *args)

    def __reduce__(self) -> Any:
        return _HookOfTwin, (self.__wrapped__,)


def _registering(register: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(register)
    def on_twin(self: object, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return register(self, _HookOfTwin(hook, self), *args, **kwargs)

    return on_twin


def _twin(module: Any, *options: Any) -> Any:
    """A module of the same class and with the very same attributes, whose call is compiled."""
    compiled, kind = Compiled(module, *options), type(module)
    members = {
        "__module__": kind.__module__,
        "__new__": lambda cls, *args, **kwargs: kind(*args, **kwargs),  # A slice, for example.
        "__wrapped__": staticmethod(compiled),
        "__call__": staticmethod(compiled),
        "__reduce_ex__": lambda self, protocol: (_twin, (module, *options)),
        "__copy__": lambda self: _twin(copy.copy(module), *options),
        "explain": staticmethod(compiled.explain),
        "profile": staticmethod(compiled.profile),
        "trace_count": property(lambda self: compiled.trace_count),
    }
    members |= {name: _registering(getattr(kind, name)) for name in _HOOKS if hasattr(kind, name)}
    subclass = types.new_class(kind.__name__, (kind,), None, lambda body: body.update(members))
    twin: Any = object.__new__(subclass)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


class Options(TypedDict, total=False):
    """Those of `torch.compile`, and `rewrites`. `backend`, `mode` and `options` have no effect."""

    fullgraph: bool
    dynamic: bool | None
    rewrites: Sequence[Rule]
    backend: object
    mode: str | None
    options: dict[str, Any] | None
    disable: bool


class _Module(Protocol):
    """What `compile` takes for a module. It then returns one of the same class."""

    @property
    def forward(self) -> Callable[..., Any]: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


Model = TypeVar("Model", bound=_Module)


class Decorator(Protocol):
    def __call__(
        self, function: Callable[Parameters, Result], /
    ) -> Compiled[Parameters, Result]: ...


@overload
def compile(model: Model, **options: Unpack[Options]) -> Model: ...  # type: ignore[overload-overlap]
@overload
def compile(
    model: Callable[Parameters, Result], **options: Unpack[Options]
) -> Compiled[Parameters, Result]: ...
@overload
def compile(model: None = None, **options: Unpack[Options]) -> Decorator: ...
def compile(model: Callable[..., Any] | None = None, **options: Unpack[Options]) -> Any:
    """Makes a function or a module run its tensor calls as native code, with the eager results.

    It takes any Python. Calls are recorded and run together, when a value is read or the function
    returns. Later calls skip the Python too, if it is proved to do nothing else.

    `fullgraph=True` raises, naming the line, where the Python cannot be skipped. `dynamic=False`
    compiles every new recording at once, however many there have been. `disable=True` returns the
    function as it is. `rewrites` are your own rules for its graph; see `treadle.graph`.

    Examples:
        >>> @treadle.compile
        ... def length(x):
        ...     return x.square().sum().sqrt()
        >>> length(treadle.tensor([3.0, 4.0]))
        tensor(5.)
    """
    for name in options.keys() - Options.__optional_keys__:
        raise TypeError(f"compile: unexpected keyword argument {name!r}")
    rewrites = options.get("rewrites", ())
    if not isinstance(rewrites, Sequence) or not all(map(callable, rewrites)):
        raise TypeError(f"compile: rewrites must be a list of functions, got {rewrites!r}")
    if model is None:
        return functools.partial(compile, **options)
    if not callable(model):
        raise TypeError(f"compile: expected a function or a module, got {type(model).__name__}")
    if options.get("disable"):
        return model
    is_module = hasattr(type(model), "forward") and hasattr(model, "__dict__")
    make = _twin if is_module else Compiled
    return make(model, bool(options.get("fullgraph")), options.get("dynamic"), tuple(rewrites))
