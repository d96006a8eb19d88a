"""The native code that runs a table of steps, and the loop of the workers that help it.

A step is done when its tasks are, not when all threads have come by. So a worker that is asleep, busy or
descheduled delays nothing: the others steal its tasks. A worker reads a run's memory only while it owns a
task that it has not yet reported, during which the step cannot end.
"""

from __future__ import annotations

import functools
from typing import Any

from nnjit.compiler.cpu.layout import Entry, Lane, Pool, Run, Status
from nnjit.compiler.llvm import objects
from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.llvm.function import Module
from nnjit.compiler.llvm.index import Index, Size, differs, divide, less, smaller
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.target import Target

_HALF = 1 << 32
_SPINS_PER_YIELD = 256
_AWAKE_NS = 1_000_000  # Long enough to span the Python between two runs.


class _Words:
    """A record of `layout`."""

    def __init__(self, address: Size) -> None:
        assert isinstance(address, Index)
        self.address, self._pointer = address, Pointer.to(address)

    def at(self, field: Size) -> Pointer:
        return self._pointer + field * 8

    def __getitem__(self, field: Size) -> Index:
        return self.at(field).word()

    def __setitem__(self, field: Size, value: Size) -> None:
        self.at(field).set_word(value)


@functools.cache
def walker_code(target: Target) -> bytes:
    """An object with `walk0(run, position)`, `work1(pool, lane)` and `stop2(pool, lane)`."""
    return objects.compile_object(walker_module(target).text(), target)


def walker_module(target: Target) -> Module:
    module = Module(target)
    for name, generate in [("walk", _walk), ("work", _work), ("stop", _stop)]:
        k = IRBuilder(target, 2)
        generate(k)
        module.add(k, name)
    return module


def _walk(k: IRBuilder) -> None:
    """Returns 0 at the end, the position to resume from, or minus one more than that of a failed step."""
    run = _Words(k.parameter(0))
    pool, own = _Words(run[Run.POOL]), _Words(run.address + Run.OWN_LANE * 8)
    mode, count, timings = k.flush_denormals(), run[Run.ENTRIES], run[Run.TIMINGS]
    size = _gather_team(k, run, pool, own)
    run[Run.STATUS] = 0
    began = _now(k, pool)
    state: list[Any] = [k.parameter(1), began]
    with k.when(less(state[0], count), state), k.repeat(state) as again:
        position, start = state
        entry = _Words(run[Run.TABLE] + position * (Entry.SIZE * 8))
        first, end = entry[Entry.FIRST], entry[Entry.END]
        members = smaller(size, end - first)
        with k.when(less(members, 2)), k.loop(first, end) as task:
            _run_task(k, run, entry, task, own)
        with k.when(less(1, members)):
            _share(k, run, pool, own, entry, members)
        now = _now(k, pool)
        with k.when(differs(timings, 0)):
            stamps = _Words(timings + position * 16)
            stamps[0] = k.select(differs(stamps[0], 0), stamps[0], start)
            stamps[1] = stamps[1] + now - start  # over all the trips of a loop
        status = run[Run.STATUS]
        stays = differs(status, Status.JUMP)
        with k.when(less(Status.JUMP - 1, status)):
            run[Run.STATUS] = 0
        following = position + k.select(stays, 1, entry[Entry.JUMP])
        state[:] = [k.variable(following), now]
        limit = k.select(less(now - began, run[Run.PAUSE]), count, 0)
        again.append(less(following, k.select(differs(run[Run.STATUS], 0), 0, limit)))
    with k.loop(1, size) as member:
        _Words(run[Run.TEAM + member]).at(Lane.TAKEN).release(0)
    k.set_float_mode(mode)
    k.leave_if(differs(run[Run.STATUS], 0), -state[0])
    k.leave_if(less(state[0], count), state[0])


def _gather_team(k: IRBuilder, run: _Words, pool: _Words, own: _Words) -> Index:
    """Take workers that no other run has."""
    own[Lane.SCRATCH], run[Run.TEAM] = run[Run.SCRATCH], own.address
    size = [k.variable(1)]
    workers = k.select(less(0, run[Run.HELPERS]), pool.at(Pool.WORKERS).acquire(), 0)
    with k.loop(0, workers, 1, size) as worker, k.when(less(size[0] - 1, run[Run.HELPERS]), size):
        lane = _Words(pool.address + (Pool.LANES + worker * Lane.SIZE) * 8)
        with k.when(less(lane.at(Lane.TAKEN).update("xchg", 1), 1), size):
            lane[Lane.RUN] = run.address
            lane[Lane.SCRATCH] = run[Run.SCRATCH] + size[0] * run[Run.SCRATCH_EACH]
            run[Run.TEAM + size[0]] = lane.address
            size[0] = k.variable(size[0] + 1)
    run[Run.TEAM_SIZE] = size[0]
    return size[0]


def _share(k: IRBuilder, run: _Words, pool: _Words, own: _Words, entry: _Words, members: Size) -> None:
    """Deal out ranges in team order, so that a thread meets the same part of a tensor step after step."""
    first, tasks = entry[Entry.FIRST], entry[Entry.END] - entry[Entry.FIRST]
    run[Run.DONE] = 0
    with k.loop(0, members) as member:
        lane = _Words(run[Run.TEAM + member])
        low, high = (first + divide(tasks * (member + n), members)[0] for n in (0, 1))
        lane[Lane.ENTRY] = entry.address
        lane.at(Lane.TASKS).release(low + high * _HALF)
    with k.loop(1, members) as member:
        lane = _Words(run[Run.TEAM + member])
        with k.when(differs(lane.at(Lane.ASLEEP).acquire(), 0)):
            _wake(k, pool, lane)
    done = _drain(k, run, entry, own, own, stealing=False) + _steal(k, run, entry, own)
    spins = [k.variable(0)]
    with k.when(less(done, tasks)), k.repeat(spins) as again:
        spins[0] = _spin(k, pool, spins[0])
        again.append(less(run.at(Run.DONE).acquire() + done, tasks))


def _work(k: IRBuilder) -> None:
    pool, lane = _Words(k.parameter(0)), _Words(k.parameter(1))
    k.flush_denormals()
    state: list[Any] = [k.variable(0), k.variable(0)]  # spins without work, and when the first yield came
    with k.repeat(state) as again:
        with k.when(_has_tasks(lane.at(Lane.TASKS).acquire()), state):
            claimed = lane.at(Lane.TASKS).update("add", 1)
            with k.when(_has_tasks(claimed)):
                run, entry = _Words(lane[Lane.RUN]), _Words(lane[Lane.ENTRY])
                _run_task(k, run, entry, claimed % _HALF, lane)
                done = 1 + _drain(k, run, entry, lane, lane, stealing=False) + _steal(k, run, entry, lane)
                run.at(Run.DONE).update("add", done)
            state[0] = k.variable(0)
        state[0] = _spin(k, pool, state[0])
        with k.when(less(state[0] % _SPINS_PER_YIELD, 1), state):
            now = _now(k, pool)
            state[1] = k.variable(k.select(differs(state[0], _SPINS_PER_YIELD), state[1], now))
            with k.when(less(_AWAKE_NS, now - state[1]), state):
                _sleep(k, pool, lane)
                state[0] = k.variable(0)
        again.append(less(lane.at(Lane.STOP).acquire(), 1))


def _steal(k: IRBuilder, run: _Words, entry: _Words, own: _Words) -> Size:
    done = [k.variable(0)]
    with k.loop(0, run[Run.TEAM_SIZE], 1, done) as member:
        victim = _Words(run[Run.TEAM + member])
        done[0] = k.variable(done[0] + _drain(k, run, entry, victim, own, stealing=True))
    return done[0]


def _drain(k: IRBuilder, run: _Words, entry: _Words, lane: _Words, own: _Words, *, stealing: bool) -> Index:
    """Run the lane's tasks, and count them. A thief takes from the far end."""
    done = [k.variable(0)]
    with k.when(_has_tasks(lane.at(Lane.TASKS).acquire()), done), k.repeat(done) as again:
        change = -_HALF if stealing else 1
        claimed = lane.at(Lane.TASKS).update("add", change)
        with k.when(_has_tasks(claimed), done):
            _run_task(k, run, entry, claimed // _HALF - 1 if stealing else claimed % _HALF, own)
            done[0] = k.variable(done[0] + 1)
        again.append(_has_tasks(claimed + change))
    return done[0]


def _has_tasks(word: Size) -> Any:
    return less(word % _HALF, word // _HALF)


def _run_task(k: IRBuilder, run: _Words, entry: _Words, task: Size, own: _Words) -> None:
    status = k.call(entry[Entry.FUNCTION], entry[Entry.ARGUMENTS], run[Run.BASES], task, own[Lane.SCRATCH])
    with k.when(differs(status, 0)):
        run.at(Run.STATUS).release(status)


def _spin(k: IRBuilder, pool: _Words, spins: Index) -> Index:
    """Now and then offer the core to others, in case there are more threads than cores."""
    k.pause()
    with k.when(less((spins + 1) % _SPINS_PER_YIELD, 1)):
        k.call(pool[Pool.YIELD])
    return k.variable(spins + 1)


def _sleep(k: IRBuilder, pool: _Words, lane: _Words) -> None:
    """Whoever clears ASLEEP releases the lock once. If work came meanwhile, the worker wakes itself."""
    lane.at(Lane.ASLEEP).update("xchg", 1)
    is_wanted = k.select(_has_tasks(lane.at(Lane.TASKS).acquire()), 1, lane.at(Lane.STOP).acquire())
    with k.when(less(0, is_wanted)):
        _wake(k, pool, lane)
    k.call(pool[Pool.ACQUIRE], lane[Lane.LOCK], 1)


def _wake(k: IRBuilder, pool: _Words, lane: _Words) -> None:
    with k.when(differs(lane.at(Lane.ASLEEP).update("xchg", 0), 0)):
        k.call(pool[Pool.RELEASE], lane[Lane.LOCK])


def _now(k: IRBuilder, pool: _Words) -> Index:
    slot = k.stack(8)
    returned = k.call(pool[Pool.CLOCK], slot.address)
    return k.variable(k.select(differs(pool[Pool.CLOCK_WRITES], 0), slot.word(), returned))


def _stop(k: IRBuilder) -> None:
    pool, lane = _Words(k.parameter(0)), _Words(k.parameter(1))
    lane.at(Lane.STOP).update("xchg", 1)
    _wake(k, pool, lane)
