"""A process that does the work, so that a crash or a hang is a result like any other."""

import faulthandler
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

_PATIENCE = 300
"""Seconds for one call."""


class Worker:
    def __init__(self):
        self._pool = None

    def call(self, function, *arguments, if_crashed=None):
        """Return the function's result. If the process dies, it prints its stack and is replaced."""
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(_watched, function, *arguments).result()
        except BrokenProcessPool:
            self.close()
            return if_crashed

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def _watched(function, *arguments):
    warnings.simplefilter("ignore")
    faulthandler.enable(all_threads=False)
    faulthandler.dump_traceback_later(_PATIENCE, exit=True)
    try:
        return function(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()
