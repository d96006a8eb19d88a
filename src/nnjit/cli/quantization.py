"""What became of a model's quantisation."""

from collections.abc import Mapping

from nnjit import Network
from nnjit.types import Array

_QUANTIZED_OPERATORS = ("quantize", "qlinear", "integer", "qgemm", "nbits")


def is_quantized(network: Network) -> bool:
    """Whether the model rounds its activations, as far as its ends and its operators show."""
    if any(info.quantization for info in (*network.inputs, *network.outputs)):
        return True
    return any(word in node.op.lower() for node in network.graph.nodes for word in _QUANTIZED_OPERATORS)


def is_built(network: Network) -> bool:
    """False while the build waits for real inputs."""
    return bool(network._runner.variants.linked)


def float_leftovers(network: Network, inputs: Mapping[str, Array] | None) -> list[tuple[str, str]]:
    """Each product of quantised tensors that computes in float, and why. Optimises the model anew."""
    runner = network._runner
    feed = None if inputs is None else runner.feeder.read(inputs)
    with runner.variants.compiling() as compilation:
        return compilation.float_leftovers(
            feed.request if feed else runner.feeder.plain_request, feed.arrays if feed else None
        )
