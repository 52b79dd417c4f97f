"""The native loops that run a program's table on several threads.

The calling thread leads. For each phase it posts a job in every helper's mailbox and runs its own.
A job belongs to whoever claims it, and a thread that is done claims those still waiting, so a
helper that is asleep or descheduled holds nobody up. A job's scratch memory and sink copies go
with the job, so the result does not depend on who ran it.
"""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from treadle.compiler.codegen import instructions as code
from treadle.compiler.codegen.instructions import I32, I64, POINTER
from treadle.compiler.codegen.values import Value, intrinsic, select
from treadle.compiler.cpu import table
from treadle.compiler.cpu.protocol import LINE, WORD, Call, Mailbox, Pool, Team
from treadle.compiler.cpu.table import address_in, word
from treadle.compiler.cpu.target import Target

SPINS_BEFORE_YIELDING = 500
SPINS_BEFORE_SLEEPING = 5_000  # A millisecond or two: longer than the gap between steps.


def shared_module(target: Target) -> ir.Module:
    """Defines `run(call)`, which returns whether a check failed, and `serve(pool, worker)`."""
    module = ir.Module()
    run_job = table.job_function(module)
    claim = _define_claim(module, run_job)
    _define_run(module, run_job, claim, target)
    _define_serve(module, claim, target)
    _define_guest(module, claim, target)
    _define_trips(module)
    with table.kernel_function(module, "stamp", 2) as (row, _, (previous, elapsed), _):
        # For profiles: adds the time since the last stamp to a total.
        builder = row.builder
        now = row.holding(intrinsic(builder, "llvm.readcyclecounter", I64, []))
        code.store(word(builder, elapsed) + now - word(builder, previous), elapsed)
        code.store(now, previous)
    return module


def _define_claim(module: ir.Module, run_job: ir.Function) -> ir.Function:
    """Defines a function that runs a mailbox's job if it can claim it, and says whether it did."""
    builder, (pool, worker) = code.define(module, "claim", ir.FunctionType(I64, [POINTER, I64]))
    builder.function.linkage = "internal"
    mailbox, zero = _mailbox(pool, worker), worker.like(0)

    def run() -> None:
        job, start = (word(builder, mailbox, field).llvm for field in (Mailbox.JOB, Mailbox.TABLE))
        builder.call(
            run_job, [job, start, address_in(builder, mailbox, Mailbox.SLOTS), worker.llvm]
        )
        builder.atomic_rmw("add", _at(builder, pool, Pool.FINISHED), I64(1), "release")

    def take() -> list[Value]:
        taken = zero.holding(builder.atomic_rmw("xchg", mailbox, I64(0), "acquire"))
        code.when(taken > 0, [], run)
        return [taken]

    builder.ret(code.when(_peek(zero, mailbox) > 0, [zero], take)[0].llvm)
    return builder.function


def _define_run(
    module: ir.Module, run_job: ir.Function, claim: ir.Function, target: Target
) -> None:
    """Defines the calling thread's loop over the phases."""
    builder, (call,) = code.define(module, "run", ir.FunctionType(I64, [POINTER]))
    start, program = (word(builder, call, field) for field in (Call.TABLE, Call.PROGRAM))
    slots, pool, failed = (
        address_in(builder, call, f) for f in (Call.SLOTS, Call.POOL, Call.FAILED)
    )
    zero, one = start.like(0), start.like(1)
    leader, finished = (_at(builder, pool, field) for field in (Pool.LEADER, Pool.FINISHED))

    def phase(entry: ir.Value) -> ir.Value:
        workers = word(builder, entry)

        def run_own(worker: Value, _: object = None) -> None:
            job = word(builder, entry, worker + 1)
            builder.call(run_job, [job.llvm, start.llvm, slots, worker.llvm])

        def post(worker: Value, _: object) -> None:
            mailbox = _mailbox(pool, worker)
            code.store(word(builder, entry, worker + 1), _at(builder, mailbox, Mailbox.JOB))
            code.store(start, _at(builder, mailbox, Mailbox.TABLE))
            code.store(word(builder, call, Call.SLOTS), _at(builder, mailbox, Mailbox.SLOTS))
            _publish(builder, I64(1), mailbox)

        def claim_for(worker: Value, _: object) -> None:
            builder.call(claim, [pool, worker.llvm])

        def wait(carried: list[Value]) -> tuple[list[Value], Value]:
            is_waiting = _peek(zero, finished) < workers - 1
            code.when(is_waiting, [], lambda: _pause(pool, carried[0], target))
            return [carried[0] + 1], is_waiting

        def take_helpers() -> list[Value]:
            return [zero.holding(builder.atomic_rmw("xchg", leader, I64(1), "acquire"))]

        (alone,) = code.when(workers > 1, [one], take_helpers)
        with builder.if_else((alone > 0).llvm) as (by_itself, with_helpers):
            with by_itself:  # One job, or another thread's call has the helpers.
                code.repeat(zero, workers, 1, [], run_own)
            with with_helpers:
                _publish(builder, I64(0), finished)
                code.repeat(one, workers, 1, [], post)
                run_own(zero)
                code.repeat(one, workers, 1, [], claim_for)
                code.loop([zero], wait)
                _publish(builder, I64(0), leader)
        with builder.if_then((word(builder, failed) > 0).llvm):
            builder.ret(I64(1))
        return code.advance(builder, entry, (workers + 1) * WORD)

    table.each_entry(start + program, phase)
    builder.ret(I64(0))


def run_once(like: Value, call: ir.Value) -> Value:
    """Emits a call of `run`."""
    builder = like.builder
    return like.holding(builder.call(builder.module.globals["run"], [call]))


def _define_trips(module: ir.Module) -> None:
    """Defines a kernel that runs a `Call` several times, and moves its slots after each.

    It also takes words: the number of trips, that of slots, and each slot's step in bytes. Both
    numbers are at least one.
    """
    with table.kernel_function(module, "trips", 2) as (row, _, (call, words), _):
        builder, zero = row.builder, row.like(0)
        slots = address_in(builder, call, Call.SLOTS)

        def move(slot: Value, _: object) -> None:
            moved = word(builder, slots, slot) + word(builder, words, slot + 2)
            code.store(moved, code.advance(builder, slots, slot * WORD))

        def trip(number: Value, _: object) -> None:
            run_once(zero, call)
            code.repeat(zero, word(builder, words, 1), 1, [], move)

        code.repeat(zero, word(builder, words), 1, [], trip)


def _define_serve(module: ir.Module, claim: ir.Function, target: Target) -> None:
    """Defines a helper's loop, which returns when there has been no work for a while."""
    signature = ir.FunctionType(ir.VoidType(), [POINTER, I64])
    builder, (pool, worker) = code.define(module, "serve", signature)

    def poll(carried: list[Value]) -> tuple[list[Value], Value]:
        idle = _claim_or_pause(pool, worker, carried[0], claim, target)

        def is_mid_phase() -> list[Value]:  # The next one may be only moments away.
            return [_peek(worker, _at(builder, pool, Pool.LEADER)) > 0]

        is_fresh = idle < SPINS_BEFORE_SLEEPING
        return [idle], code.when(~is_fresh, [is_fresh], is_mid_phase)[0]

    code.loop([worker.like(0)], poll)
    flag = code.advance(builder, pool, worker + Pool.ASLEEP * WORD)
    _publish(builder, ir.IntType(8)(1), flag)
    builder.ret_void()


def _define_guest(module: ir.Module, claim: ir.Function, target: Target) -> None:
    """Defines the loop of an OpenMP thread, which helps until its team's call is done."""
    builder, (team,) = code.define(module, "guest", ir.FunctionType(ir.VoidType(), [POINTER]))
    builder.function.linkage = "internal"
    pool, workers = address_in(builder, team, Team.POOL), word(builder, team, Team.WORKERS)
    arrived = builder.atomic_rmw("add", _at(builder, team, Team.ARRIVED), I64(1), "monotonic")
    worker = workers.holding(arrived)

    def poll(carried: list[Value]) -> tuple[list[Value], Value]:
        idle = _claim_or_pause(pool, worker, carried[0], claim, target)
        return [idle], _peek(worker, _at(builder, team, Team.IS_DONE)).equals(0)

    with builder.if_then((worker < workers).llvm):
        code.loop([worker.like(0)], poll)
    builder.ret_void()


def with_guests(
    pool: ir.Value, workers: Value, openmp: list[Value], run: Callable[[], Value]
) -> Value:
    """Emits `run`, inside a parallel region of these two OpenMP functions unless they are null."""
    builder, (start, end) = workers.builder, openmp
    with builder.goto_entry_block():
        block = builder.alloca(I64, int(Team.SIZE))
        team = builder.inttoptr(builder.ptrtoint(block, I64), POINTER)

    def call(function: Value, *arguments: ir.Value) -> None:
        signature = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
        builder.call(builder.inttoptr(function.llvm, signature.as_pointer()), arguments)

    with builder.if_then((start > 0).llvm):
        first = {Team.POOL: workers.holding(builder.ptrtoint(pool, I64)), Team.WORKERS: workers}
        first |= {Team.ARRIVED: workers.like(1), Team.IS_DONE: workers.like(0)}
        for field, value in first.items():
            code.store(value, _at(builder, team, field))
        # Zero asks for the usual number of threads. Any other would make OpenMP end or start some.
        call(start, builder.module.globals["guest"], team, I32(0))
    result = run()
    with builder.if_then((start > 0).llvm):
        _publish(builder, I64(1), _at(builder, team, Team.IS_DONE))
        call(end)
    return result


def _claim_or_pause(
    pool: ir.Value, worker: Value, idle: Value, claim: ir.Function, target: Target
) -> Value:
    """Emits one turn of a helper. Gives how many turns in a row have now found no job."""

    def claim_onwards(carried: list[Value]) -> tuple[list[Value], Value]:
        claimed = worker.holding(worker.builder.call(claim, [pool, carried[0].llvm]))
        return [carried[0] + 1], claimed > 0

    (stopped_at,) = code.loop([worker], claim_onwards)
    idle = select(stopped_at > worker + 1, 0, idle + 1)
    _pause(pool, idle, target)
    return idle


def _pause(pool: ir.Value, spins: Value, target: Target) -> None:
    """Emits one step of a spin-wait, which after a while yields the processor."""
    builder = spins.builder
    if target.triple.startswith("x86"):
        intrinsic(builder, "llvm.x86.sse2.pause", ir.VoidType(), [])
    with builder.if_then((spins > SPINS_BEFORE_YIELDING).llvm):
        address = word(builder, pool, Pool.YIELD).llvm
        builder.call(builder.inttoptr(address, ir.FunctionType(I32, []).as_pointer()), [])


def _at(builder: ir.IRBuilder, pointer: ir.Value, field: int) -> ir.Value:
    return code.advance(builder, pointer, field * WORD)


def _mailbox(pool: ir.Value, worker: Value) -> ir.Value:
    return code.advance(worker.builder, pool, (worker * LINE + Pool.MAILBOXES) * WORD)


def _peek(like: Value, pointer: ir.Value) -> Value:
    """Emits an atomic load, with acquire ordering."""
    return like.holding(like.builder.load_atomic(pointer, "acquire", WORD, typ=I64))


def _publish(builder: ir.IRBuilder, value: ir.Value, pointer: ir.Value) -> None:
    """Emits an atomic store, with release ordering."""
    # llvmlite's atomic store wants a pointer that names what it points to.
    typed = builder.inttoptr(builder.ptrtoint(pointer, I64), value.type.as_pointer())
    builder.store_atomic(value, typed, "release", value.type.width // 8)
