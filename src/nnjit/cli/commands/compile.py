"""`nnjit compile`"""

import time
from typing import Annotated, Any

import typer

from nnjit import BackendError, InputError
from nnjit.cli.feeding import Feeding
from nnjit.cli.loading import Loading
from nnjit.cli.output import AsJson, print_json, progress, say
from nnjit.runtime.cache import Cache, key_of
from nnjit.runtime.host import choose_target
from nnjit.runtime.runtime import precompile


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
    targets = [choose_target(name.strip()).name for name in (target or "").split(",")]
    must_run = bool(feeding.inputs or feeding.shape)
    if must_run and targets != [choose_target().name]:
        raise InputError("inputs and --shape make the model run, so they cannot go with another --target")
    cache = Cache.from_environment()
    if not cache.write(key := key_of("probe"), lambda _: None).is_stored:
        raise BackendError(f"the cache {cache.folder} is turned off, read-only, full, or open to other users")
    cache.discard(key)
    seconds = {name: _compile_for(name, loading, feeding if must_run else None) for name in targets}
    result: dict[str, Any] = {"cache": cache.folder, "threads": loading.thread_count}
    if as_json:
        print_json(result | {"seconds": seconds})
        return
    for name, taken in seconds.items():
        say(f"Compiled for {name} in {taken:.1f} s.")
    say("Loads with threads={threads} find it in {cache}".format(**result))


def _compile_for(target: str, loading: Loading, feeding: Feeding | None) -> float:
    start = time.perf_counter()
    if feeding:
        with loading.load() as network:
            inputs = feeding.arrays(network.inputs)
            with progress("Running"):
                network.run(inputs)
    else:
        with progress(f"Compiling for {target}"):
            is_cached = precompile(loading.model, target, threads=loading.threads, **loading.options)
        if not is_cached:
            raise InputError(
                "nothing was cached: the model needs inputs or --shape, or its backends keep no code"
            )
    return time.perf_counter() - start
