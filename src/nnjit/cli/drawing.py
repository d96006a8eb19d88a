"""The steps of a run as a Graphviz graph."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from nnjit import Network
from nnjit.cli.output import abridge, escape_controls
from nnjit.measure.steps import StepTime
from nnjit.types import in_dependency_order

_COLOURS = ["#cfe8cf", "#fde2b8", "#cfdff5", "#e8d3ee", "#f5d0d0"]


def draw(network: Network, steps: Sequence[StepTime]) -> str:
    backends = list(dict.fromkeys(["cpu", "reference", *(step.backend for step in steps)]))
    lines = ['node [shape=box, style="filled,rounded", fontname="sans-serif", fontsize=10]']
    for side, infos in (("input", network.inputs), ("output", network.outputs)):
        lines += [f"{side}{i} [label={_quote(info.name)}, fillcolor=white]" for i, info in enumerate(infos)]
    for index, step in enumerate(steps):
        label = _quote(step.label, abridge(step.nodes), step.backend)
        colour = _COLOURS[backends.index(step.backend) % len(_COLOURS)]
        lines.append(f'step{index} [label={label}, fillcolor="{colour}"]')
    lines += [f"{source} -> {target}" for source, target in dict.fromkeys(_edges(network, steps))]
    return "digraph {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _edges(network: Network, steps: Sequence[StepTime]) -> Iterator[tuple[str, str]]:
    """The model's edges between the steps that took its nodes. A node with no step passes its sources on."""
    steps_of = defaultdict(list)
    for index, step in enumerate(steps):
        for name in step.nodes:
            steps_of[name].append(index)
    names = {index: f"step{index}" for index in range(len(steps))}
    names |= {-1 - index: f"input{index}" for index in range(len(network.inputs))}
    sources = {info.name: {-1 - index} for index, info in enumerate(network.inputs)}
    for node in in_dependency_order(network.graph.nodes):
        previous = set().union(*(sources.get(name, ()) for name in node.inputs))
        for index in steps_of[node.name]:
            yield from ((names[source], names[index]) for source in sorted(previous) if source < index)
            previous = {index, *(source for source in previous if source > index)}
        sources |= dict.fromkeys(filter(None, node.outputs), previous)
    for index, info in enumerate(network.outputs):
        yield from ((names[source], f"output{index}") for source in sorted(sources.get(info.name, ())))


def _quote(*lines: str) -> str:
    """Graphviz reads backslashes and HTML entities even inside quotes."""
    texts = (escape_controls(line) for line in lines if line)
    escaped = (text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for text in texts)
    return '"' + "\\n".join(escaped) + '"'
