"""Run trials in a worker process, so that a crash or a hang is a result like any other."""

import faulthandler
import gc
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

from nnjit import limits
from tests.fuzz.mutations import mutant
from tests.fuzz.trial import attempt

_MEMORY = 4 * 2**30
_PATIENCE = 20
"""Seconds of processor time for one trial."""


class Result(NamedTuple):
    number: int
    outcome: str
    """As from `attempt`, or "crashed", or "hung"."""
    detail: str

    @property
    def is_fault(self):
        return self.outcome in ("failed", "crashed", "hung")


def campaign(originals, numbers, backends=None):
    """Each trial's result, in order. A worker that dies is replaced."""
    context, pending = multiprocessing.get_context("spawn"), list(numbers)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "stack")
        while pending:
            results, sender = context.Pipe(duplex=False)
            worker = context.Process(
                target=_work, args=(originals, pending, backends, sender, log), daemon=True
            )
            worker.start()
            sender.close()
            try:
                for index, number in enumerate(pending, 1):  # noqa: B007 - `index` counts the trials done
                    try:
                        if results.poll(30 * _PATIENCE):
                            yield Result(number, *results.recv())
                            continue
                    except EOFError:
                        worker.join()
                    is_hung = worker.exitcode in (None, -signal.SIGPROF)
                    yield Result(number, "hung" if is_hung else "crashed", log.read_text())
                    break
                pending = pending[index:]
            finally:
                worker.kill()
                worker.join()


def _work(originals, numbers, backends, sender, log):
    os.environ.update(NNJIT_CACHE_DIR=str(log.parent / "cache"), NNJIT_CACHE_MB="2")
    warnings.simplefilter("ignore")
    limits.TRIPS = limits.Limit(2000, limits.TRIPS.unit)  # Reaching the real one takes as long as a hang.
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    gc.freeze()  # Collections would go through all the originals, again and again.
    with log.open("w") as stack:
        faulthandler.enable(stack, all_threads=False)
        faulthandler.register(signal.SIGPROF, stack, all_threads=False, chain=True)
        for number in numbers:
            subject = mutant(originals, number)
            signal.setitimer(signal.ITIMER_PROF, _PATIENCE)
            sender.send(attempt(subject, number, backends))
