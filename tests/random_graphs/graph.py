"""A graph in no particular format, which remembers what each tensor holds in each run."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(eq=False)
class Tensor:
    name: str
    arrays: tuple = ()
    """The content in each run. It is empty until the peer has run the tensor's node."""
    is_constant: bool = False
    declared: Any = None
    """Whatever else the format writes about the tensor, such as its quantisation."""

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def shapes(self):
        return [array.shape for array in self.arrays]

    @property
    def shape(self):
        """The sizes, with `None` where they differ between runs."""
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*self.shapes, strict=True)]

    def sizes(self, axis):
        """Return the size of one axis in each run."""
        return [shape[axis] for shape in self.shapes]


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    inputs: tuple
    """Tensors, and `None` for each that is left out."""
    outputs: tuple
    attributes: dict = field(default_factory=dict)

    @property
    def subgraphs(self):
        return {name: item for name, item in self.attributes.items() if isinstance(item, Graph)}

    @property
    def reads(self):
        """The inputs, and the tensors that the subgraphs take from outside."""
        captured = [x for graph in self.subgraphs.values() for x in graph.free]
        return [*filter(None, self.inputs), *captured]


@dataclass(frozen=True, eq=False)
class Graph:
    """A tensor that no node makes is a constant or an input, so removing a node leaves a valid graph."""

    nodes: tuple
    outputs: tuple
    parameters: tuple = ()
    """The inputs that a subgraph gets from its node."""

    @staticmethod
    def of(node):
        return Graph((node,), node.outputs)

    @property
    def free(self):
        """The tensors that are read here and come from outside."""
        made = {*self.parameters, *(y for node in self.nodes for y in node.outputs)}
        return list(dict.fromkeys(x for node in self.nodes for x in node.reads if x not in made))

    @property
    def inputs(self):
        return [x for x in self.free if not x.is_constant]

    @property
    def constants(self):
        return [x for x in self.free if x.is_constant]

    def feeds(self, run):
        return [x.arrays[run] for x in self.inputs]

    def walk(self):
        """Yield the nodes, with those of all subgraphs."""
        for node in self.nodes:
            yield node
            for graph in node.subgraphs.values():
                yield from graph.walk()

    def pruned(self):
        """Return the graph without the nodes that no output needs."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update(node.reads)
        return replace(self, nodes=tuple(reversed(kept)))

    def listing(self, run):
        """Return a line for each node, with the shapes of one run. A dynamic size has a question mark."""

        def show(x):
            if x is None:
                return "_"
            array = x.arrays[run]
            if x.is_constant and array.size <= 8:
                return str(array.tolist())
            sizes = (
                f"{n}?" if fixed is None else str(n) for n, fixed in zip(array.shape, x.shape, strict=True)
            )
            return f"{x.name}:{x.dtype}[{','.join(sizes)}]" + (f"<{x.declared}>" if x.declared else "")

        lines = [f"given {', '.join(map(show, self.parameters))}"] if self.parameters else []
        for node in self.nodes:
            settings = [f"{key}={item}" for key, item in node.attributes.items() if key not in node.subgraphs]
            arguments = ", ".join([*map(show, node.inputs), *settings])
            lines.append(f"{', '.join(map(show, node.outputs))} = {node.op}({arguments})")
            for name, graph in node.subgraphs.items():
                lines += [f"  {name}:", *(f"    {line}" for line in graph.listing(run))]
        return [*lines, f"return {', '.join(y.name for y in self.outputs)}"]
