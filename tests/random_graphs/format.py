"""What the driver needs to know about a file format."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from tests.random_graphs.graph import Graph


class Theme(NamedTuple):
    """A kind of model. Rewrites need several related nodes in a row, which an even mixture seldom gives."""

    pieces: list
    """Functions of a `Grower` and a tensor, which return a tensor or a list. Repeat one to favour it."""
    ranks: tuple
    """The first input has one of these."""
    channel_axis: int


class Format(ABC):
    name: str
    """Also the suffix of its files."""
    index_type: type
    """The type of the constants that a piece writes as Python integers."""
    themes: list

    @abstractmethod
    def serialize(self, graph):
        """Return the model's bytes, with `graph.inputs` and `graph.outputs` in their order.

        While a node is on trial it is the whole graph, and its outputs have no arrays yet.
        """

    @abstractmethod
    def peer(self, graph):
        """Return the judge: a function from a list of inputs to the list of outputs, which may raise."""

    def other_peers(self, graph):
        """Yield more such functions. Where one of them sides with nnjit, the judge is doubted."""
        yield from ()

    def first_tensor(self, grower, shapes):
        """Return the tensor from which a graph grows."""
        return grower.input(shapes)

    def run_roughly(self, node, feeds, noise):
        """Return a node's results as another correct implementation might round them.

        `noise(shape)` gives numbers between -1 and 1.
        """
        return [_with_rounding_errors(y, noise) for y in self.peer(Graph.of(node))(feeds)]


def _with_rounding_errors(array, noise):
    """Return floats moved by a few roundings of the tensor's larger items. Zeros and masks stay."""
    if array.dtype.kind != "f":
        return array
    exact = array.astype(np.float64)
    is_ordinary = (np.abs(exact) < 1e20) & (exact != 0)
    magnitude = np.abs(exact) + np.abs(exact[np.abs(exact) < 1e3]).max(initial=0)
    error = np.where(is_ordinary, magnitude, 0) * (1e-3 if array.dtype == np.float16 else 2e-6)
    return np.asarray(exact + error * noise(array.shape), array.dtype)
