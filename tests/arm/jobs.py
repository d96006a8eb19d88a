"""What the tests of whole models run, here and in the emulator."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import nnjit
from nnjit.host import choose_target


def best_target():
    return choose_target().name


def first_output(network, x):
    return next(iter(network.run(x).values()))


def run_model(cache, model, x, options, runs=1):
    """The first output of each run. Two callers share the runs, and so compete for the workers."""
    os.environ["NNJIT_CACHE_DIR"] = cache
    with nnjit.load(model, **options) as network, ThreadPoolExecutor(2) as callers:
        return list(callers.map(lambda _: first_output(network, x), range(runs)))


def keeps_denormals():
    return bool(np.float32(1e-30) * np.float32(1e-10))


def run_saved(path, requests):
    """The outputs of one execution's runs."""
    found = []
    with nnjit.load(path, threads=2) as network, network.execution() as execution:
        for request in requests:
            for index, array in enumerate(request):
                execution.set_input(index, array)
            found.append([*map(np.array, execution.run().values())])
    return found
