"""`nnjit compile` and `nnjit export`"""

import os
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import nnjit
from nnjit import InputError
from nnjit.cli.feeding import Feeding
from nnjit.cli.loading import Loading, names_in
from nnjit.cli.output import AsJson, print_json, say

_Targets = Annotated[
    str | None,
    typer.Option(metavar="NAME,...", help="The processors to compile for, such as avx2. Default: this one."),
]


_Carry = Annotated[
    list[str] | None,
    typer.Option(
        metavar="OUTPUT=INPUT", help="Compile for executions that feed this output back as this input."
    ),
]


_TUNED = "Tuning changed {changed} of {layers} kinds of layers: {untuned_ms:.3g} ms became {tuned_ms:.3g} ms."


class System(StrEnum):
    linux = "linux"
    windows = "windows"
    macos = "macos"


def compile(
    loading: Loading,
    feeding: Feeding,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.nnjit", help="Write a saved model.")
    ] = None,
    target: _Targets = None,
    system: Annotated[
        str | None, typer.Option(metavar="NAME,...", help="Of linux, windows and macos. Default: this one.")
    ] = None,
    carry: _Carry = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="First time other choices for each layer, and keep the best.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write a saved model, which loads without the compiler, or else fill the cache.

    With inputs or --shape it also compiles what only such inputs call for.
    """
    machines: dict[str, Any] = {
        "targets": names_in(target),
        "systems": names_in(system),
        "carry": _pairs(carry),
    }
    tuned = {"tuning": _tune(loading, feeding, machines["targets"])} if tune else {}
    if output:
        inputs = _examples(loading, feeding)
        compiled = nnjit.compile(loading.model, output, inputs=inputs, **machines, **loading.options)
        seconds, place = compiled.seconds, {"path": output, "bytes": output.stat().st_size}
    else:
        running = _run_once(loading, feeding, machines["targets"]) if feeding.is_given else 0
        compiled = nnjit.compile(loading.model, **machines, **loading.options)
        if not (compiled.has_code or feeding.is_given):
            raise InputError(
                "nothing was cached: the model needs inputs or --shape, or its backends keep no code"
            )
        seconds = {name: taken + running for name, taken in compiled.seconds.items()}
        place = {"cache": compiled.path, "threads": loading.threads or os.cpu_count()}
    if as_json:
        print_json(place | {"seconds": seconds} | tuned)
        return
    if tuned:
        say(_TUNED.format(**tuned["tuning"]))
    for name, taken in seconds.items():
        say(f"Compiled for {name} in {taken:.1f} s.")
    say(f"Saved {output}, {place['bytes']:,} bytes." if output else f"Loads find it in {compiled.path}")


def export(
    loading: Loading,
    feeding: Feeding,
    name: Annotated[str, typer.Option(help="A C identifier, with which the files and functions begin.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the files.")],
    target: _Targets = None,
    system: Annotated[System | None, typer.Option(help="Default: this one.")] = None,
    carry: _Carry = None,
    capacity: Annotated[
        int | None, typer.Option(min=1, help="The positions of a carried tensor that grows.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write the model as a C library, for programs and devices without Python.

    With inputs or --shape it also compiles what only such inputs call for.
    """
    options: dict[str, Any] = (
        loading.options
        | {"carry": _pairs(carry), "capacity": capacity}
        | ({"system": system.value} if system else {})
    )
    inputs = _examples(loading, feeding)
    paths = nnjit.export(loading.model, output, name=name, targets=names_in(target), inputs=inputs, **options)
    sizes = {str(path): path.stat().st_size for path in paths}
    if as_json:
        print_json({"files": sizes})
        return
    for path, size in sizes.items():
        say(f"Wrote {path}, {size:,} bytes.")


def _tune(loading: Loading, feeding: Feeding, targets: list[str]) -> dict[str, Any]:
    from nnjit.measure.tuning import tune  # It loads the compiler.

    if targets:
        raise InputError("--tune times this machine, so it takes no --target")
    with loading.load() as network:
        inputs = feeding.arrays(network.inputs)
    return tune(loading.model, inputs, threads=loading.threads, **loading.options)._asdict()


def _pairs(carry: list[str] | None) -> dict[str, str]:
    if wrong := [text for text in carry or () if "=" not in text]:
        raise InputError(f"--carry needs OUTPUT=INPUT, got {wrong[0]!r}")
    return dict(text.split("=", 1) for text in carry or ())


def _examples(loading: Loading, feeding: Feeding) -> list[Any]:
    if not feeding.is_given:
        return []
    with loading.load() as network:
        return [feeding.arrays(network.inputs)]


def _run_once(loading: Loading, feeding: Feeding, targets: list[str]) -> float:
    """Run the model so that the cache gets what these inputs need, and return the seconds that it took."""
    start = time.perf_counter()
    with nnjit.Runtime() as runtime:
        if {*targets} - {runtime.backends["cpu"].device.split()[0]}:
            raise InputError(
                "inputs and --shape make the model run, so they go with another --target only with -o"
            )
    with loading.load() as network, loading.progress("running"):
        network.run(feeding.arrays(network.inputs))
    return time.perf_counter() - start
