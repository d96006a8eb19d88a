"""`nnjit verify`"""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from nnjit import Network
from nnjit.cli.feeding import Feeding
from nnjit.cli.loading import Loading, Original
from nnjit.cli.output import AsJson, complain, print_json, print_table, say
from nnjit.measure.agreement import FLOAT_TOLERANCE, NARROW_TOLERANCE, is_quantized, relative_error
from nnjit.types import ModelNode, in_dependency_order

_LAYERS_SHOWN = 8
_QUANTIZED_TOLERANCE = 0.1
"""A value that rounds the other way moves by a whole step, and later layers spread that."""


def verify(
    loading: Loading,
    feeding: Feeding,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="Relative L2 error. Default: 1e-4, 0.03 in 16 bits, 0.1 in 8 bits."),
    ] = None,
    against: Original = None,
    as_json: AsJson = False,
) -> None:
    """Compare the backends with the reference backend, and name the first node that departs."""
    original = loading.original(against)
    with loading.load() as network, original.load(backends=["reference"], precision=None) as reference:
        inputs = feeding.arrays(network.inputs)
        limit = _default_tolerance(network, loading) if tolerance is None else tolerance

        def errors_of(tensors: list[str] | None) -> dict[str, float]:
            found, expected = (each.run(inputs, outputs=tensors) for each in (network, reference))
            return {name: relative_error(found[name], expected[name]) for name in expected}

        with loading.progress("comparing"):
            errors = errors_of(None)
            wrong = {name: error for name, error in errors.items() if error > limit}
            nodes = [] if against else in_dependency_order(network.graph.nodes)  # Bisecting compiles.
            departure = _find_departure(nodes, wrong, errors_of, limit)
            losses = _rounding_losses(network, inputs) if loading.precision == "int8" and not against else []
        if departure:
            backends = {entry.node: entry.backend for entry in network.placement}
            departure["backend"] = backends.get(departure["node"])
    if as_json:
        result = {"agrees": not wrong, "tolerance": limit, "errors": errors, "first_departure": departure}
        print_json(result | {"rounded_layers": [{"node": name, "error": error} for name, error in losses]})
    else:
        print_table(["output", ">relative error"], ([name, f"{error:.1e}"] for name, error in errors.items()))
        if losses:
            say()
            rows = ([name, f"{error:.1e}"] for name, error in losses[:_LAYERS_SHOWN])
            print_table(["layer in 8 bits", ">its own error"], rows)
            say(f"Of {len(losses)} layers in 8 bits, these lose most. --float32 NODE keeps one in float.")
        if not wrong:
            say(f"Every output is within {limit:g} of the reference.")
    if wrong:
        message = "{op} {node!r} on {backend} departs first: its output {tensor!r} is off by {error:.1e}"
        complain("error", message.format(**departure) if departure else f"{[*wrong]} differ")
        raise typer.Exit(1)


def _rounding_losses(network: Network, inputs: dict[str, Any]) -> list[tuple[str, float]]:
    from nnjit.measure.rounding import rounding_errors  # It loads the compiler.

    return sorted(rounding_errors(network, inputs).items(), key=lambda item: item[1], reverse=True)


def _default_tolerance(network: Network, loading: Loading) -> float:
    if is_quantized(network) or loading.precision == "int8":
        return _QUANTIZED_TOLERANCE
    return NARROW_TOLERANCE if loading.precision else FLOAT_TOLERANCE


def _find_departure(
    nodes: Sequence[ModelNode],
    wrong: dict[str, float],
    errors_of: Callable[[list[str]], dict[str, float]],
    limit: float,
) -> dict[str, Any] | None:
    """Bisect the nodes behind the wrong outputs.

    Asking for one node's outputs keeps all before it fused, so a fault in a fused kernel shows too.
    """
    suspects = _behind(nodes, set(wrong))
    departure = None
    while suspects:
        node = suspects[(len(suspects) - 1) // 2]
        errors = {name: wrong[name] for name in node.outputs if name in wrong}
        errors = errors or errors_of([name for name in node.outputs if name])
        tensor = max(errors, key=errors.__getitem__)
        before = _behind(suspects, set(node.inputs))
        if errors[tensor] > limit:
            departure = {"node": node.name, "op": node.op, "tensor": tensor, "error": errors[tensor]}
            suspects = before
        else:
            cleared = {node, *before}
            suspects = [suspect for suspect in suspects if suspect not in cleared]
    return departure


def _behind(nodes: Sequence[ModelNode], tensors: set[str]) -> list[ModelNode]:
    """Those of `nodes`, which are in running order, that `tensors` depend on."""
    needed = []
    for node in reversed(nodes):
        if tensors.intersection(filter(None, node.outputs)):
            needed.append(node)
            tensors.update(node.inputs)
    return needed[::-1]
