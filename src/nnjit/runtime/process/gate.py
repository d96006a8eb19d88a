"""Admit runs until closed, then wait for those already admitted."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from threading import Condition, get_ident
from typing import Any, TypeVar

from nnjit.errors import StateError
from nnjit.runtime.process import host
from nnjit.runtime.process.workers import is_worker

T = TypeVar("T")


class Gate:
    """A ticket is the identity of a running thread, or any other object for a queued run.

    Passing takes no lock: a run adds its ticket and then reads the flag, while `close` sets the flag and
    then reads the tickets, so one of them sees the other.
    """

    def __init__(self, what: str) -> None:
        self.is_closed = False
        self._what = what
        self._tickets: list[object] = []
        self._emptied = Condition()
        host.reset_after_fork(self)

    def call(self, work: Callable[..., T], *arguments: Any) -> T:
        """Do `work` inside the gate.

        A context manager would not do: Ctrl-C can strike as its methods begin, and strand the ticket.
        """
        tickets, thread = self._tickets, get_ident()
        try:
            tickets.append(thread)
            if self.is_closed:
                self.check()
            return work(*arguments)
        finally:
            tickets.remove(thread)
            if self.is_closed:
                self._wake_closers()

    def reserve(self, ticket: object) -> None:
        """For a queued run. Call `release` even if this raises."""
        self._tickets.append(ticket)
        self.check()

    def release(self, ticket: object) -> None:
        with suppress(ValueError):
            self._tickets.remove(ticket)
        if self.is_closed:
            self._wake_closers()

    def check(self) -> None:
        """Looks again under the lock, because an attempt to close may be withdrawn."""
        if self.is_closed:
            with self._emptied:
                if self.is_closed:
                    raise StateError(f"{self._what} is closed")

    @property
    def holds_this_thread(self) -> bool:
        return get_ident() in self._tickets

    def close(self, *, inside_a_run: bool = False) -> None:
        """A thread that is itself inside a run must not wait, since what it waits for may need it."""
        with self._emptied:
            was_closed, self.is_closed = self.is_closed, True
            if self._tickets and (inside_a_run or self.holds_this_thread or is_worker()):
                self.is_closed = was_closed
                raise StateError(f"{self._what} is in use, and a callback cannot wait for it to close")
            self._emptied.wait_for(lambda: not self._tickets)

    def _wake_closers(self) -> None:
        with self._emptied:
            self._emptied.notify_all()

    def _after_fork(self) -> None:
        self._tickets[:] = [ticket for ticket in self._tickets if ticket == get_ident()]
        self._emptied = Condition()


def through(gates: Iterable[Gate], work: Callable[..., T], *arguments: Any) -> T:
    """Do `work` inside all of `gates`."""
    for gate in gates:
        work, arguments = gate.call, (work, *arguments)
    return work(*arguments)
