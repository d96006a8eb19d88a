"""`nnjit bench`"""

import time
from typing import Annotated, Any

import typer

from nnjit import InputError
from nnjit.cli.feeding import Feeding
from nnjit.cli.loading import Loading, Original
from nnjit.cli.output import AsJson, complain, figure, print_json, print_table, say
from nnjit.measure.contest import hold_contest, local_path
from nnjit.measure.engines import Settings, installed_peers
from nnjit.measure.timing import time_calls

_COLUMNS = {
    "runs": "runs",
    "min_ms": "min ms",
    "median_ms": "median ms",
    "p90_ms": "p90 ms",
    "p99_ms": "p99 ms",
    "runs_per_second": "runs/s",
}


def bench(
    loading: Loading,
    feeding: Feeding,
    seconds: Annotated[float, typer.Option(min=0, help="How long to keep timing.")] = 3.0,
    callers: Annotated[int, typer.Option(min=1, help="How many threads call the network at once.")] = 1,
    compare: Annotated[
        bool,
        typer.Option("--compare", help="Time ONNX Runtime, LiteRT and OpenVINO too, and check the answers."),
    ] = False,
    against: Original = None,
    as_json: AsJson = False,
) -> None:
    """Measure a model's latency and throughput."""
    start = time.perf_counter()
    with loading.load() as network:
        result: dict[str, Any] = {"load_seconds": time.perf_counter() - start, "cached": network.cached}
        inputs = feeding.arrays(network.inputs)
        with loading.progress("first run"):
            network.run(inputs)
        if not compare:  # No spinner here: drawing it would disturb the timing.
            result["engines"] = {"nnjit": time_calls([network.run] * callers, inputs, seconds).summary()}
    threads = network.threads
    if compare:
        path = local_path(loading.original(against).model)
        if loading.signature or path.is_dir():
            raise InputError("--compare works on the main graph of an ONNX or TFLite file")
        if not (peers := installed_peers(str(path))):
            raise InputError("--compare needs a peer: pip install onnxruntime, ai-edge-litert or openvino")
        settings = Settings(threads, callers, options=loading.options, saved=against and loading.model)
        with loading.progress(f"timing nnjit, {', '.join(peers)}"):
            result |= hold_contest(str(path), lambda infos: inputs, peers, settings, seconds).summary()
    result |= {"threads": threads, "callers": callers}
    if as_json:
        print_json(result)
    else:
        _show(result)
    if compare and not result["agrees"]:
        complain("error", "no peer can run this model" if result["error"] is None else _difference(result))
        raise typer.Exit(1)


def _show(result: dict[str, Any]) -> None:
    source = " from the cache" if result["cached"] else ""
    say("Loaded{} in {load_seconds:.2f} s. Threads: {threads}, callers: {callers}.".format(source, **result))
    rows = (
        [name, times["runs"], *(figure(times[key]) for key in list(_COLUMNS)[1:])]
        for name, times in result["engines"].items()
    )
    print_table(["engine", *(f">{heading}" for heading in _COLUMNS.values())], rows)
    for peer, reason in result.get("failures", {}).items():
        say(f"{peer} cannot run it: {reason[:200]}")
    if result.get("ratio"):
        say(f"nnjit runs at {result['ratio']:.2f}× the speed of the fastest peer, {result['fastest_peer']}.")
        say(f"The answers agree: the relative error is {result['error']:.1e}.")


def _difference(result: dict[str, Any]) -> str:
    return (
        f"the answers differ: the relative error is {result['error']:.1e}, above {result['tolerance']:.1e}."
        " Try real inputs, or `nnjit verify`"
    )
