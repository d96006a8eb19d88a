"""Admit runs until closed, then wait for those already admitted."""

from __future__ import annotations

import threading
from collections.abc import Iterable

from nnjit.errors import StateError
from nnjit.runtime.process import host
from nnjit.runtime.process.workers import is_worker


class Gate:
    """A ticket is the identity of a running thread, or any other object for a queued run.

    Passing takes no lock: a run adds its ticket and then reads the flag, while `close` sets the flag and
    then reads the tickets, so one of them sees the other.
    """

    def __init__(self, what: str) -> None:
        self.is_closed = False
        self._what = what
        self._tickets: list[object] = []
        self._emptied = threading.Condition()
        host.reset_after_fork(self)

    def enter(self, ticket: object) -> None:
        self._tickets.append(ticket)
        if self.is_closed:
            self.leave(ticket)
            self.check()
            self.enter(ticket)  # The attempt to close was withdrawn.

    def leave(self, ticket: object) -> None:
        self._tickets.remove(ticket)
        if self.is_closed:
            with self._emptied:
                self._emptied.notify_all()

    def check(self) -> None:
        if self.is_closed:
            with self._emptied:
                if self.is_closed:
                    raise StateError(f"{self._what} is closed")

    @property
    def holds_this_thread(self) -> bool:
        return threading.get_ident() in self._tickets

    def close(self, *, inside_a_run: bool = False) -> None:
        """A thread that is itself inside a run must not wait, since what it waits for may need it."""
        with self._emptied:
            was_closed, self.is_closed = self.is_closed, True
            if self._tickets and (inside_a_run or self.holds_this_thread or is_worker()):
                self.is_closed = was_closed
                raise StateError(f"{self._what} is in use, and a callback cannot wait for it to close")
            self._emptied.wait_for(lambda: not self._tickets)

    def _after_fork(self) -> None:
        self._tickets = [ticket for ticket in self._tickets if ticket == threading.get_ident()]
        self._emptied = threading.Condition()


class Admission:
    """Passes all of `gates` or none. A `with` block leaves them at its end."""

    __slots__ = ("_gates", "_ticket")

    def __init__(self, gates: Iterable[Gate], ticket: object) -> None:
        self._gates: list[Gate] = []
        self._ticket = ticket
        try:
            for gate in gates:
                gate.enter(ticket)
                self._gates.append(gate)
        except BaseException:
            self.leave()
            raise

    def leave(self, *exception: object) -> None:
        while self._gates:
            self._gates.pop().leave(self._ticket)

    def __enter__(self) -> None:
        pass

    __exit__ = leave
