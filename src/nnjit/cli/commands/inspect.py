"""`nnjit inspect`"""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from nnjit import TensorInfo
from nnjit.cli.drawing import draw
from nnjit.cli.feeding import Feeding
from nnjit.cli.loading import Loading
from nnjit.cli.output import AsJson, abridge, describe_type, print_json, print_table, say
from nnjit.measure.agreement import is_quantized
from nnjit.measure.steps import time_steps


def inspect(
    loading: Loading,
    feeding: Feeding,
    nodes: Annotated[bool, typer.Option("--nodes", help="List where each node runs.")] = False,
    steps: Annotated[bool, typer.Option("--steps", help="Run the model, and list its fused steps.")] = False,
    dot: Annotated[Path | None, typer.Option(help="Run the model, and draw its steps for Graphviz.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a model's inputs and outputs, where it runs, what was fused, and what stayed in float."""
    with loading.load() as network:
        result: dict[str, Any] = {
            "inputs": list(map(_describe, network.inputs)),
            "outputs": list(map(_describe, network.outputs)),
            "metadata": dict(network.metadata),
        }
        inputs = feeding.arrays(network.inputs) if steps or dot or feeding.is_given else None
        if inputs is not None:
            with loading.progress("running"):
                found = time_steps(network, inputs, seconds=0)
            result["steps"] = [{"label": s.label, "backend": s.backend, "nodes": s.nodes} for s in found]
            if dot:
                dot.write_text(draw(network, found), encoding="utf-8")
        result["placement"] = list(map(asdict, network.placement))
        for variant in network.variants[-1:]:
            result["guards"] = [{"condition": text, "node": node} for text, node in variant.guards.items()]
            if is_quantized(network):
                result["in_float"] = [{"node": node, "reason": why} for node, why in variant.in_float.items()]
    if as_json:
        print_json(result)
        return
    _show_ends(result)
    _show_placement(result["placement"], nodes)
    if steps:
        say()
        rows = (
            [i, step["backend"], step["label"], ", ".join(step["nodes"])]
            for i, step in enumerate(result["steps"])
        )
        print_table([">step", "backend", "label", "nodes"], rows)
    if result.get("guards"):
        say()
        say("Inputs that break one of these conditions cost another compile.")
        print_table(["condition", "node"], (guard.values() for guard in result["guards"]))
    if "in_float" in result:
        _show_leftovers(result["in_float"])


def _describe(info: TensorInfo) -> dict[str, Any]:
    return {
        "name": info.name,
        "dtype": info.dtype.name,
        "shape": info.shape,
        "dim_names": info.dim_names,
        "kind": info.kind,
        "map_types": info.map_types and ["string" if t.hasobject else t.name for t in info.map_types],
        "quantization": info.quantization and asdict(info.quantization),
    }


def _show_ends(result: dict[str, Any]) -> None:
    def row(side: str, info: dict[str, Any]) -> list[str]:
        labels = dict(enumerate(info["dim_names"]))
        shape = info["shape"] and [
            labels.get(i) or "?" if n is None else n for i, n in enumerate(info["shape"])
        ]
        type = ("sequence of " if info["kind"] == "sequence" else "") + describe_type(info["dtype"], shape)
        if info["map_types"]:
            type = "{} from {} to {}".format(info["kind"], *info["map_types"])
        if quantization := info["quantization"]:
            if quantization["axis"] is None:
                type += ", scale {scale:.6g}, zero point {zero_point}".format(**quantization)
            else:
                type += f", a scale for each of axis {quantization['axis']}"
        return [side, info["name"], type]

    print_table(
        [" ", "name", "type"], (row(s, info) for s in ("input", "output") for info in result[f"{s}s"])
    )


def _show_placement(placement: list[dict[str, Any]], each_node: bool) -> None:
    say()
    if any(entry["backend"] is None for entry in placement):
        say("This model is compiled at its first run. Give inputs or --shape to see where its nodes run.")
        placement = [entry | {"backend": "-"} for entry in placement]
    if each_node:
        columns = ["node", "op", "backend", "reason"]
        print_table(columns, (list(map(entry.get, columns)) for entry in placement))
    else:
        counts = Counter((entry["op"], entry["backend"], entry["reason"]) for entry in placement)
        print_table(
            [">nodes", "op", "backend", "reason"], ([count, *key] for key, count in counts.most_common())
        )


def _show_leftovers(leftovers: list[dict[str, str]]) -> None:
    say()
    if not leftovers:
        say("Every matmul of quantised tensors computes in integers.")
    for reason in dict.fromkeys(entry["reason"] for entry in leftovers):
        say(f"In float, because {reason}: {abridge([e['node'] for e in leftovers if e['reason'] == reason])}")
