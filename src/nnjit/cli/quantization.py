"""What became of a model's quantisation."""

from collections.abc import Mapping

from nnjit import Network
from nnjit.compiler.graph import Array
from nnjit.runtime.boundary.feeding import default_request
from nnjit.runtime.variants import building
from nnjit.runtime.variants.examples import guessed_examples, real_examples

_QUANTIZED_OPERATORS = ("quantize", "qlinear", "integer", "qgemm", "nbits")


def is_quantized(network: Network) -> bool:
    """Whether the model rounds its activations, as far as its ends and its operators show."""
    if any(info.quantization for info in (*network.inputs, *network.outputs)):
        return True
    return any(word in node.op.lower() for node in network.graph.nodes for word in _QUANTIZED_OPERATORS)


def is_built(network: Network) -> bool:
    """False while the build waits for real inputs."""
    return bool(network._engine.variants.linked)


def float_leftovers(network: Network, inputs: Mapping[str, Array] | None) -> list[tuple[str, str]]:
    """Each product of quantised tensors that computes in float, and why. Optimises the model anew."""
    from nnjit.compiler import optimize

    variants = network._engine.variants
    if inputs is None:
        request = default_request(variants.description)
        examples = guessed_examples(variants.description)
    else:
        feed = network._engine.feeder.read(inputs)
        request = feed.request
        examples = real_examples(variants.description, request, feed.arrays)
    assert examples is not None, "a network that is built has example inputs"
    traced = building.import_graph(variants.source.model(), request, examples)
    with traced.assumptions.active():
        optimize.optimize(traced.graph)
        return optimize.float_leftovers(traced.graph)
