"""Runs the steps of GPUs and plug-ins on other threads, while a run goes on with work that is independent."""

from __future__ import annotations

import contextvars
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress

from nnjit.runtime.steps import Action, Control, Detachable, Failure, Tensors, Work
from nnjit.runtime.threads import Job, Workers

_LEAST_NS = 100_000
"""Waking a thread and then being woken by it takes about half of this."""


class _Span:
    """A step, and the stretch of the program during which it may run."""

    def __init__(self, step: int, join: int, word: int) -> None:
        self.step, self.join, self.word = step, join, word
        self.future: Future[Failure | None] | None = None
        self.left_at = 0
        self.own_ns = self.beside_ns = _LEAST_NS
        """How long the step took in the last run, and the work up to its join."""

    def perform(self, work: Work, control: Control | None) -> Failure | None:
        start = time.perf_counter_ns()
        try:
            return work()
        finally:
            self.own_ns = time.perf_counter_ns() - start
            if control and control.on_step:
                control.add_span(self.step, start, self.own_ns)


class Overlap:
    """The background steps of one context.

    A step stays on the calling thread if it, or the work beside it, was too short in the last run.
    """

    def __init__(self, spans: Iterable[Sequence[int]], tensors: Tensors, helpers: Workers) -> None:
        self._tensors, self._helpers = tensors, helpers
        self._spans = [_Span(*span) for span in spans]
        self.starts = {span.step: span for span in self._spans}
        self.joins = {span.join: span for span in self._spans}

    def start(self, step: int, action: Action, control: Control | None) -> int | None:
        assert isinstance(action, Detachable)
        span, work, words = self.starts[step], action.bind(self._tensors, control), self._tensors.words
        words[span.word] = 1
        is_away = min(span.own_ns, span.beside_ns) >= _LEAST_NS and self._hand_over(span, work, control)
        if not is_away and (failure := span.perform(work, control)):
            return failure.report(words)
        span.left_at = time.perf_counter_ns()
        return None

    def join(self, step: int) -> int | None:
        span, words = self.joins[step], self._tensors.words
        span.beside_ns = time.perf_counter_ns() - span.left_at
        failure = span.future.result() if span.future else None
        span.future, words[span.word] = None, 0
        return failure.report(words) if failure else None

    def abandon(self) -> None:
        """Wait for the steps that a failed run has left. They use its memory, so Ctrl-C must wait too."""
        for span in self._spans:
            while span.future and not span.future.cancel() and not span.future.done():
                with suppress(KeyboardInterrupt):
                    span.future.exception()
            span.future, self._tensors.words[span.word] = None, 0

    def _hand_over(self, span: _Span, work: Work, control: Control | None) -> bool:
        context, span.future = contextvars.copy_context(), Future()
        try:
            self._helpers.submit(
                Job(span.future, lambda: context.run(span.perform, work, control), lambda: None), "high"
            )
        except RuntimeError:  # The system has no more threads. Runs finish without.
            span.future = None
        return span.future is not None
