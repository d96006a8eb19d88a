"""`nnjit compile`"""

import os
import time
from typing import Annotated

import typer

import nnjit
from nnjit import InputError
from nnjit.cli.feeding import Feeding
from nnjit.cli.loading import Loading
from nnjit.cli.output import AsJson, print_json, say


def compile(
    loading: Loading,
    feeding: Feeding,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="NAME,...", help="The processors to compile for, such as avx2. Default: this one."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Fill the cache ahead of time, as for a container image. Later loads need the same options.

    With inputs or --shape it runs the model too, and so compiles what only real inputs call for.
    """
    targets = [name.strip() for name in target.split(",")] if target else []
    must_run, start = bool(feeding.inputs or feeding.shape), time.perf_counter()
    if must_run:
        with nnjit.Runtime() as runtime:
            if {*targets} - {runtime.backends["cpu"].device.split()[0]}:
                raise InputError(
                    "inputs and --shape make the model run, so they cannot go with another --target"
                )
        with loading.load() as network, loading.progress("running"):
            network.run(feeding.arrays(network.inputs))
    running = time.perf_counter() - start
    compiled = nnjit.compile(loading.model, targets=targets, **loading.options)
    if not (compiled.has_code or must_run):
        raise InputError(
            "nothing was cached: the model needs inputs or --shape, or its backends keep no code"
        )
    seconds = {name: taken + running for name, taken in compiled.seconds.items()}
    if as_json:
        print_json({"cache": compiled.path, "threads": loading.threads or os.cpu_count(), "seconds": seconds})
        return
    for name, taken in seconds.items():
        say(f"Compiled for {name} in {taken:.1f} s.")
    say(f"Loads find it in {compiled.path}")
