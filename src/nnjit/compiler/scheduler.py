"""The native code that every image holds: it runs ranges of steps, with a pool of threads to share their
tasks.

A step is done when its tasks are, not when all threads have come by. So a worker that is asleep, busy or
descheduled delays nothing: the others steal its tasks. A worker reads a run's memory only while it owns a
task that it has not yet reported, during which the step cannot end.
"""

from __future__ import annotations

from typing import Any

from nnjit.abi import MOST_THREADS, PoolWord, Status, Word
from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.llvm.index import Condition, Index, Size, differs, divide, larger, less, smaller
from nnjit.compiler.llvm.memory import Words

_HALF = 1 << 32
_SPINS_PER_YIELD = 256
_AWAKE_NS = 1_000_000  # Long enough to span the Python between two runs.

# A step's *work* is its flops plus eight times its bytes: about 64 for a cycle.
LEAST_SHARED_WORK = 1 << 17
_WORK_PER_CLOCK_READING = 1 << 22
WORK_PER_CALL = 1 << 11
WORK_PER_SLICE = 1 << 32
"""A longer step runs in slices of its tasks, so that a run can pause within it."""


class Private:
    """The words of a run that only native code uses. Those that other threads write lie 16 apart."""

    PREPARE, BODY, STEPS, TABLE, RUN = range(Word.END, Word.END + 5)
    """Where the program's two functions, `run_steps`, the table of steps and `run` lie in the code."""
    ARENA, SCRATCH, SCRATCH_EACH = range(RUN + 1, RUN + 4)
    """The slot of the host's arena, where in it the threads' scratch starts, and how much each has."""
    BLOCK, CURSOR, TASK = range(32, 35)
    """Where a run resumes: a block of the program, a step, and a task. The cursor is negative in between."""
    BUDGET, BEGAN, TEAM_SIZE = range(35, 38)
    ENTROPY = 38
    DONE, STATUS = 48, 49
    OWN_QUEUE = 64
    TEAM = 80
    """The addresses of the team's queues, the caller's first."""
    END = TEAM + MOST_THREADS


class StepWord:
    """A row of the table of steps. The first two are offsets into the code, and the rest numbers of words."""

    KERNEL, ARGUMENTS, TASKS, FLOPS, TRAFFIC, SIZE = range(6)
    HOST = -1
    """In place of a kernel: the caller performs this step."""


class _Queue:
    """One thread's share of the current step."""

    LOCK = 0
    """Held at all times, except to wake the worker."""
    TASKS = 1
    """The next task in the low half and the end in the high half. Whoever moves either inward owns a task."""
    STEP, FIRST_TASK, RUN, MEMBER, ASLEEP, STOP = range(2, 8)
    TAKEN = 8
    """Whether a run has this worker in its team."""


def prepare(k: IRBuilder) -> None:
    """`prepare(words, 0)`: compute the sizes that follow from the inputs' shapes, and check their guards."""
    run = Words(k.parameter(0))
    k.leave_if(True, k.call(run[Word.CODE] + run[Private.PREPARE], run.address))


def run(k: IRBuilder) -> None:
    """`run(words, is_resumed)`: run the program until it ends or needs its caller, and return a `Status`."""
    run = Words(k.parameter(0))
    with k.when(less(k.parameter(1), 1)):
        run[Private.BLOCK], run[Private.CURSOR], run[Word.RECORDED] = 0, -1, 0
        with k.when(differs(run[Word.STARTED], 0)):
            run[Word.STARTED] = read_clock(k, Words(run[Word.POOL]))
    run[Private.BUDGET], run[Private.BEGAN], run[Private.TEAM_SIZE] = _WORK_PER_CLOCK_READING, 0, 0
    mode = k.flush_denormals()
    status = k.call(run[Word.CODE] + run[Private.BODY], run.address)
    with k.loop(1, run[Private.TEAM_SIZE]) as member:
        Words(run[Private.TEAM + member]).at(_Queue.TAKEN).release(0)
    k.set_float_mode(mode)
    k.leave_if(True, status)


def run_steps(k: IRBuilder) -> None:
    """`run_steps(words, first, end)`: run these steps, or those that a resumed run has left of them."""
    run, end = Words(k.parameter(0)), k.parameter(2)
    pool, timings, cursor = Words(run[Word.POOL]), run[Word.TIMINGS], run[Private.CURSOR]
    is_fresh = less(cursor, 0)
    state: list[Any] = [k.select(is_fresh, k.parameter(1), cursor), k.select(is_fresh, 0, run[Private.TASK])]
    run[Private.CURSOR], run[Private.STATUS] = -1, 0
    _charge(k, run, pool, WORK_PER_CALL, *state)  # A loop without a step must pause too.
    with k.when(less(state[0], end), state), k.repeat(state) as again:
        number, first = state
        step = _row_of(run, number)
        tasks, flops, traffic = (run[step[field]] for field in range(StepWord.TASKS, StepWord.SIZE))
        work = flops + 8 * traffic
        wanted = k.select(less(work, LEAST_SHARED_WORK), 1, smaller(run[Word.THREADS], tasks))
        last = [k.variable(tasks)]
        with k.when(less(WORK_PER_SLICE, work), last):
            slices = divide(work, WORK_PER_SLICE)[0] + 1
            last[0] = k.variable(smaller(tasks, first + larger(divide(tasks, slices)[0], wanted)))
        _charge(k, run, pool, larger(work, 0) + WORK_PER_CALL, number, first)
        with k.when(less(pool.at(PoolWord.REQUESTED).acquire(), wanted - 1)):
            run[Word.DETAILS] = wanted - 1
            _stop(k, run, Status.THREADS, number, number, first)
        start = [k.variable(0)]
        with k.when(differs(timings, 0), start):
            start[0] = read_clock(k, pool)
        with k.when(differs(step[StepWord.KERNEL], StepWord.HOST)):
            _run_tasks(k, run, pool, step, first, last[0], wanted)
        with k.when(differs(timings, 0)):
            sums, is_whole = Words(timings + number * 32), k.select(less(last[0], tasks), 0, 1)
            sums[0] = k.select(differs(sums[0], 0), sums[0], k.select(less(0, tasks), start[0], 0))
            for field, amount in enumerate(
                [read_clock(k, pool) - start[0], flops * is_whole, traffic * is_whole], 1
            ):
                sums[field] = sums[field] + amount
        with k.when(less(step[StepWord.KERNEL], 0)):
            _stop(k, run, Status.HOST, number, number + 1, 0)
        with k.when(differs(status := run[Private.STATUS], 0)):
            _stop(k, run, status, number, number, 0)
        has_more = less(last[0], tasks)
        state[:] = map(k.variable, [k.select(has_more, number, number + 1), k.select(has_more, last[0], 0)])
        again.append(less(state[0], end))


def run_alone(k: IRBuilder, run: Words, steps: range, scratch: Size) -> None:
    """Run all tasks of these steps on this thread, and return from the function on any status."""
    code = run[Word.CODE]
    with k.loop(steps.start, steps.stop) as number:
        step = _row_of(run, number)
        kernel, arguments = code + step[StepWord.KERNEL], code + step[StepWord.ARGUMENTS]
        with k.loop(0, run[step[StepWord.TASKS]]) as task:
            status = k.call(kernel, arguments, run.address, task, scratch)
            k.leave_if(differs(status, 0), status)


def work(k: IRBuilder) -> None:
    """`work(pool, index)`: be that worker until it is stopped."""
    pool, queue = _worker(k)
    k.flush_denormals()
    state: list[Any] = [k.variable(0), k.variable(0)]  # spins without work, and when the first yield came
    with k.repeat(state) as again:
        with k.when(_has_tasks(queue.at(_Queue.TASKS).acquire()), state):
            claimed = queue.at(_Queue.TASKS).update("add", 1)
            with k.when(_has_tasks(claimed)):
                run = Words(queue[_Queue.RUN])
                run.at(Private.DONE).update("add", _serve(k, run, queue, claimed % _HALF))
            state[0] = k.variable(0)
        state[0] = _spin(k, pool, state[0])
        with k.when(less(state[0] % _SPINS_PER_YIELD, 1), state):
            now = read_clock(k, pool)
            state[1] = k.variable(k.select(differs(state[0], _SPINS_PER_YIELD), state[1], now))
            with k.when(less(_AWAKE_NS, now - state[1]), state):
                _sleep(k, pool, queue)
                state[0] = k.variable(0)
        again.append(less(queue.at(_Queue.STOP).acquire(), 1))


def stop(k: IRBuilder) -> None:
    """`stop(pool, index)`: make that worker return."""
    pool, queue = _worker(k)
    queue.at(_Queue.STOP).update("xchg", 1)
    _wake(k, pool, queue)


def _row_of(run: Words, number: Size) -> Words:
    return Words(run[Word.CODE] + run[Private.TABLE] + number * (8 * StepWord.SIZE))


def _worker(k: IRBuilder) -> tuple[Words, Words]:
    pool = Words(k.parameter(0))
    return pool, _queue_of(pool, k.parameter(1))


def _queue_of(pool: Words, index: Size) -> Words:
    return Words(pool.address + (PoolWord.QUEUES + index * PoolWord.QUEUE_SIZE) * 8)


def _stop(k: IRBuilder, run: Words, status: Size, step: Size, cursor: Size, task: Size) -> None:
    run[Word.STEP], run[Private.CURSOR], run[Private.TASK] = step, cursor, task
    k.leave_if(True, status)


def _charge(k: IRBuilder, run: Words, pool: Words, work: Size, step: Size, task: Size) -> None:
    """Pause before this work if it is time. The clock is read only now and then, and never in a tiny run."""
    run[Private.BUDGET] = budget = run[Private.BUDGET] - work
    with k.when(less(budget, 0)):
        now, began = read_clock(k, pool), run[Private.BEGAN]
        began = k.variable(k.select(differs(began, 0), began, now))
        run[Private.BUDGET], run[Private.BEGAN] = _WORK_PER_CLOCK_READING, began
        with k.when(less(larger(run[Word.PAUSE], 0), now - began)):
            _stop(k, run, Status.PAUSED, step, step, task)


def _run_tasks(
    k: IRBuilder, run: Words, pool: Words, step: Words, first: Size, end: Size, wanted: Size
) -> None:
    members = [k.variable(1)]
    with k.when(less(1, wanted), members):
        with k.when(less(run[Private.TEAM_SIZE], wanted)):
            _gather_team(k, run, pool, wanted)
        members[0] = k.variable(smaller(smaller(run[Private.TEAM_SIZE], wanted), end - first))
    with k.when(less(members[0], 2)), k.loop(first, end) as task:
        _run_task(k, run, step, task, 0)
    with k.when(less(1, members[0])):
        _share(k, run, pool, step, first, end - first, members[0])


def _gather_team(k: IRBuilder, run: Words, pool: Words, wanted: Size) -> None:
    """Take workers that no other run has."""
    run[Private.TEAM] = run.address + Private.OWN_QUEUE * 8
    size = [k.variable(larger(run[Private.TEAM_SIZE], 1))]
    with (
        k.loop(0, pool.at(PoolWord.WORKERS).acquire(), 1, size) as worker,
        k.when(less(size[0], wanted), size),
    ):
        queue = _queue_of(pool, worker)
        is_taken = queue.at(_Queue.TAKEN)
        with k.when(less(is_taken.acquire(), 1), size), k.when(less(is_taken.update("xchg", 1), 1), size):
            queue[_Queue.RUN], queue[_Queue.MEMBER] = run.address, size[0]
            run[Private.TEAM + size[0]] = queue.address
            size[0] = k.variable(size[0] + 1)
    run[Private.TEAM_SIZE] = size[0]


def _share(
    k: IRBuilder, run: Words, pool: Words, step: Words, first: Size, tasks: Size, members: Size
) -> None:
    """Deal out ranges in team order, so that a thread meets the same part of a tensor step after step."""
    run[Private.DONE] = 0
    with k.loop(0, members) as member:
        queue = Words(run[Private.TEAM + member])
        low, high = (divide(tasks * (member + n), members)[0] for n in (0, 1))
        queue[_Queue.STEP], queue[_Queue.FIRST_TASK] = step.address, first
        queue.at(_Queue.TASKS).release(low + k.select(less(member, 1), 1, 0) + high * _HALF)
    with k.loop(1, members) as member:
        queue = Words(run[Private.TEAM + member])
        with k.when(differs(queue.at(_Queue.ASLEEP).acquire(), 0)):
            _wake(k, pool, queue)
    done = _serve(k, run, Words(run.address + Private.OWN_QUEUE * 8), 0)
    spins = [k.variable(0)]
    with k.when(less(done, tasks)), k.repeat(spins) as again:
        spins[0] = _spin(k, pool, spins[0])
        again.append(less(run.at(Private.DONE).acquire() + done, tasks))


def _serve(k: IRBuilder, run: Words, own: Words, task: Size) -> Size:
    """Run a claimed task, the rest of this thread's queue, and what it can steal. Return how many that was.

    A thief takes from the far end. It tries its neighbours first, so that thieves do not all meet.
    """
    step, first, member = Words(own[_Queue.STEP]), own[_Queue.FIRST_TASK], own[_Queue.MEMBER]
    size = run[Private.TEAM_SIZE]
    state: list[Any] = [
        k.variable(task),
        k.variable(0),
        k.variable(0),
    ]  # the task, those done, the queues tried
    with k.repeat(state) as again:
        _run_task(k, run, step, first + state[0], member)
        state[:2] = k.variable(-1), k.variable(state[1] + 1)
        with k.repeat(state) as searching:
            is_own, victim = less(state[2], 1), member + state[2]
            tasks = Words(run[Private.TEAM + k.select(less(victim, size), victim, victim - size)]).at(
                _Queue.TASKS
            )
            with k.when(_has_tasks(tasks.acquire()), state):
                claimed = tasks.update("add", k.select(is_own, 1, -_HALF))
                found = k.select(is_own, claimed % _HALF, claimed // _HALF - 1)
                state[0] = k.variable(k.select(_has_tasks(claimed), found, -1))
            has_none = less(state[0], 0)
            state[2] = k.variable(state[2] + k.select(has_none, 1, 0))
            searching.append(less(k.select(has_none, state[2], size), size))
        again.append(less(-1, state[0]))
    done: Size = state[1]
    return done


def _has_tasks(word: Size) -> Condition:
    return less(word % _HALF, word // _HALF)


def _run_task(k: IRBuilder, run: Words, step: Words, task: Size, member: Size) -> None:
    code = run[Word.CODE]
    scratch = run[run[Private.ARENA]] + run[Private.SCRATCH] + member * run[Private.SCRATCH_EACH]
    status = k.call(code + step[StepWord.KERNEL], code + step[StepWord.ARGUMENTS], run.address, task, scratch)
    with k.when(differs(status, 0)):
        run.at(Private.STATUS).release(status)


def _spin(k: IRBuilder, pool: Words, spins: Index) -> Index:
    """Now and then offer the core to others, in case there are more threads than cores."""
    k.pause()
    with k.when(less((spins + 1) % _SPINS_PER_YIELD, 1)):
        k.call_system(pool[PoolWord.YIELD])
    return k.variable(spins + 1)


def _sleep(k: IRBuilder, pool: Words, queue: Words) -> None:
    """Whoever clears ASLEEP releases the lock once. If work came meanwhile, the worker wakes itself."""
    queue.at(_Queue.ASLEEP).update("xchg", 1)
    is_wanted = k.select(_has_tasks(queue.at(_Queue.TASKS).acquire()), 1, queue.at(_Queue.STOP).acquire())
    with k.when(less(0, is_wanted)):
        _wake(k, pool, queue)
    k.call_system(pool[PoolWord.ACQUIRE], queue[_Queue.LOCK], 1)


def _wake(k: IRBuilder, pool: Words, queue: Words) -> None:
    with k.when(differs(queue.at(_Queue.ASLEEP).update("xchg", 0), 0)):
        k.call_system(pool[PoolWord.RELEASE], queue[_Queue.LOCK])


def read_clock(k: IRBuilder, pool: Words) -> Index:
    slot = k.stack(8)
    returned = k.call_system(pool[PoolWord.CLOCK], slot.address)
    return k.variable(k.select(differs(pool[PoolWord.CLOCK_WRITES], 0), slot.word(), returned))
