"""How a layer departs from what the cost rules would choose, where tuning has measured a gain."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from nnjit.compiler.graph import Node
from nnjit.compiler.ops.fused import core_of
from nnjit.host import Caches, Target, processor_name
from nnjit.runtime.cache import Cache, key_of
from nnjit.types import VERSION, Precision


class Choices(NamedTuple):
    algorithm: int = 0
    """The rank, by estimate, among a direct convolution and Winograd's schemes."""
    panel: int = 0
    """The rank among the widths of register tiles."""
    fusion: Literal["estimated", "apart", "preferred"] = "estimated"
    """With the layer before."""
    cache: float = 1
    """The share of the second cache that bands and blocks count on."""

    def caches(self, actual: Caches) -> Caches:
        return actual._replace(l2=int(actual.l2 * self.cache))


UNTUNED = Choices()


class Tuning:
    """The choices for each kind of layer on this processor, whatever its model and its weights."""

    def __init__(self, choices: Mapping[str, Choices]) -> None:
        self.choices = dict(choices)
        self.kinds: dict[str, str] = {}
        """By the name of each of the model's nodes that a compile has asked about."""

    @staticmethod
    def read(cache: Cache, target: Target) -> Tuning:
        image = cache.read(_key(target))
        return Tuning({kind: Choices(*items) for kind, items in image.manifest.items()} if image else {})

    def write(self, cache: Cache, target: Target) -> None:
        cache.write(_key(target), lambda _: {k: v for k, v in self.choices.items() if v != UNTUNED})

    def choose(self, node: Node, precision: Precision | None) -> Choices:
        kind = key_of(core_of(node), node.op.name, [str(x.type) for x in node.inputs], precision)
        self.kinds |= {origin.name: kind for origin in node.origins}
        return self.choices.get(kind, UNTUNED)


def _key(target: Target) -> str:
    return key_of("tuning", VERSION, target.name, processor_name())
