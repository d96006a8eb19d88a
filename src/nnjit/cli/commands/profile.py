"""`nnjit profile`"""

from collections import defaultdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from nnjit.cli.feeding import Feeding
from nnjit.cli.loading import Loading
from nnjit.cli.output import AsJson, abridge, figure, print_json, print_table, say
from nnjit.measure.steps import profile_steps

_HEADINGS = ">step", "label", ">ms", ">of run", ">GFLOP/s", ">GB/s", "limit", ">of limit", ">lost ms", "nodes"
_LIMITS = (
    "The limits are {} × one core's: {flops:.0f} GFLOP/s, {integer_ops:.0f} G 8-bit operations/s,"
    " {cache_bandwidth:.0f} GB/s from cache, {memory_bandwidth:.0f} GB/s from memory."
)


class Order(StrEnum):
    run = "run"
    time = "time"
    loss = "loss"


def profile(
    loading: Loading,
    feeding: Feeding,
    seconds: Annotated[
        float, typer.Option(min=0, help="How long to keep profiling, for up to 100 runs.")
    ] = 1.0,
    sort: Annotated[
        Order, typer.Option(help="As they run, by time, or by time beyond the limit.")
    ] = Order.run,
    top: Annotated[int | None, typer.Option(min=1, help="Show only the first steps in that order.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Save a Chrome trace, which Perfetto opens.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time each step, and show its share of the processor's arithmetic or memory limit."""
    with loading.load() as network:
        inputs = feeding.arrays(network.inputs)
        with loading.progress("first run"):
            network.run(inputs)
        result = profile_steps(network, inputs, network.threads, seconds)
        if trace:
            network.profiler.save(trace)
    if as_json:
        print_json(result | {"steps": _chosen(result["steps"], sort, top)})
    else:
        show_profile(result, sort, top)


def show_profile(result: dict[str, Any], order: Order, top: int | None) -> None:
    print_table(_HEADINGS, map(_cells, _chosen(result["steps"], order, top)))
    shares: dict[str, float] = defaultdict(float)
    for step in result["steps"]:
        shares[step["backend"]] += step["share_of_run"]
    say()
    where = "".join(f", {share:.1%} on {backend}" for backend, share in shares.items())
    say(f"{len(result['steps'])} steps take {figure(result['total_ms'])} ms{where}.")
    if limits := result["core_limits"]:
        say(_LIMITS.format(result["threads"], **{name: rate / 1e9 for name, rate in limits.items()}))


def _chosen(steps: list[dict[str, Any]], order: Order, top: int | None) -> list[dict[str, Any]]:
    def cost(step: dict[str, Any]) -> float:
        return float(step["ms"] if order is Order.time or step["lost_ms"] is None else step["lost_ms"])

    return (steps if order is Order.run else sorted(steps, key=cost, reverse=True))[:top]


def _cells(step: dict[str, Any]) -> list[object]:
    time = [step["step"], step["label"], f"{step['ms']:.3f}", f"{step['share_of_run']:.1%}"]
    if step["limit"] is None:
        return [*time, "", "", f"({step['backend']})", "", "", abridge(step["nodes"])]
    rates = [f"{step['gflops']:.1f}", f"{step['gb_per_second']:.1f}"]
    limit = [step["limit"], f"{step['share_of_limit']:.0%}", f"{step['lost_ms']:.3f}"]
    return [*time, *rates, *limit, abridge(step["nodes"])]
