"""A package's models, joined into one."""

from __future__ import annotations

import dataclasses
import graphlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeVar

from nnjit import limits
from nnjit.compiler.formats.model import Emitted, Item, Model
from nnjit.compiler.formats.nnpackage.archive import Archive
from nnjit.compiler.formats.probing import is_probing, probe
from nnjit.compiler.formats.tflite import TFLiteModel
from nnjit.compiler.formats.tflite.quantization import requantize
from nnjit.compiler.graph import Dim, Origin, Value, equal, originating_from
from nnjit.errors import ModelError, require
from nnjit.sources.package_manifest import MANIFEST, Address, Manifest, parse_config, parse_manifest
from nnjit.types import CustomOp, ModelNode, Settings, TensorInfo

T = TypeVar("T")

_EDGE = "CONNECT"


class PackageModel(Model):
    format = "nnpackage"
    layout = "NHWC"

    def __init__(
        self, data: bytes | memoryview, *, label: str = "the model", custom_ops: Mapping[str, CustomOp] = {}
    ) -> None:
        try:
            archive = Archive(data)
            manifest = parse_manifest(archive.read(MANIFEST))
            if manifest.inputs is None and manifest.outputs is None:
                manifest = dataclasses.replace(manifest, models=manifest.models[:1], connections=())
            self.settings = parse_config(archive.read(manifest.config)) if manifest.config else Settings()
            self._models = _open_models(archive, manifest.models, custom_ops)
            self._connect(manifest)
        except ModelError as error:
            raise ModelError(f"{label} is not a valid nnpackage: {error}") from error.__cause__
        self.metadata = {"version": manifest.version, "models": list(manifest.models)}
        self.nodes = tuple(node for index in self._order for node in self._nodes_of(index))
        self.inner_names = tuple(name for model in self._models for name in model.inner_names)
        self.variables = {
            self._names[index, name]: content
            for index in self._order
            for name, content in self._models[index].variables.items()
        }

    def emit(self, inputs: Mapping[str, Item]) -> Emitted:
        tensors: dict[str, Item] = {}
        variables: dict[str, Value] = {}
        for index in self._order:
            model = self._models[index]
            given = {name: inputs[self._names[index, name]] for name in model.variables}
            for position, info in enumerate(model.inputs):
                target = Address(index, position)
                is_fed = target in self._sources
                given[info.name] = (
                    self._cross(target, tensors) if is_fed else inputs[self._names[index, info.name]]
                )
            emitted = model.emit(given)
            tensors |= {self._names[index, name]: item for name, item in emitted.tensors.items()}
            variables |= {self._names[index, name]: value for name, value in emitted.variables.items()}
        return Emitted(tensors, variables)

    def _connect(self, manifest: Manifest) -> None:
        first = self._models[0]
        inputs = _or_all(manifest.inputs, len(first.inputs))
        outputs = _or_all(manifest.outputs, len(first.outputs))
        for source, target in manifest.connections:
            _check_shapes(self._output(source).shape, self._input(target).shape, source, target)
        counts = Counter([*inputs, *(target for _, target in manifest.connections)])
        for index, model in enumerate(self._models):
            for position, info in enumerate(model.inputs):
                target = Address(index, position)
                require(counts[target] == 1, f"input {target} ({info.name!r}) has {counts[target]} sources")
        self._sources = {target: source for source, target in manifest.connections}
        self._order = _dependency_order(len(self._models), manifest.connections)
        ends = [(a.model, self._input(a)) for a in inputs] + [(a.model, self._output(a)) for a in outputs]
        self._names = _unique_names(self._models, {(index, info.name) for index, info in ends})
        named = [dataclasses.replace(info, name=self._names[index, info.name]) for index, info in ends]
        self.inputs, self.outputs = tuple(named[: len(inputs)]), tuple(named[len(inputs) :])

    def _input(self, address: Address) -> TensorInfo:
        return _at(_at(self._models, address.model, address).inputs, address.position, address)

    def _output(self, address: Address) -> TensorInfo:
        return _at(_at(self._models, address.model, address).outputs, address.position, address)

    def _edge(self, target: Address) -> ModelNode:
        source = self._sources[target]
        names = (
            self._names[source.model, self._output(source).name],
            self._names[target.model, self._input(target).name],
        )
        return ModelNode(f"{source}->{target}", _EDGE, names[:1], names[1:])

    def _cross(self, target: Address, tensors: Mapping[str, Item]) -> Value:
        """The tensor that an edge delivers, in the type and on the scale of the input that it feeds."""
        source, edge = self._sources[target], self._edge(target)
        value = tensors[edge.inputs[0]]
        assert isinstance(value, Value)
        if self._output(source).shape is None:
            _check_shapes(value.shape, self._input(target).shape, source, target)
        sent = self._models[source.model].subgraph.outputs[source.position]
        received = self._models[target.model].subgraph.inputs[target.position]
        try:
            with originating_from(Origin(edge.name, edge.op)):
                value = requantize(value, sent, received)
        except ModelError as error:
            raise ModelError(f"the edge {edge.name}: {error}") from None
        if is_probing():
            probe(edge, [value])
        return value

    def _nodes_of(self, index: int) -> list[ModelNode]:
        def renamed(names: Sequence[str]) -> tuple[str, ...]:
            return tuple(name and self._names[index, name] for name in names)

        model = self._models[index]
        targets = (Address(index, position) for position in range(len(model.inputs)))
        return [
            *(self._edge(target) for target in targets if target in self._sources),
            *(
                ModelNode(node.name, node.op, renamed(node.inputs), renamed(node.outputs))
                for node in model.nodes
            ),
        ]


def _open_models(
    archive: Archive, paths: Sequence[str], custom_ops: Mapping[str, CustomOp]
) -> list[TFLiteModel]:
    models, nodes = [], 0
    for index, path in enumerate(paths):
        data, prefix = archive.read(path), f"{index}:" if len(paths) > 1 else ""
        require(data[4:8] in (b"TFL3", b"CIR0"), f"{path!r} is neither a TFLite nor a Circle file")
        models.append(TFLiteModel(data, label=repr(path), custom_ops=custom_ops, node_prefix=prefix))
        nodes += len(models[-1].nodes)
        limits.NODES.check(nodes, "the package")
    return models


def _or_all(addresses: tuple[Address, ...] | None, count: int) -> tuple[Address, ...]:
    return tuple(Address(0, position) for position in range(count)) if addresses is None else addresses


def _at(items: Sequence[T], index: int, address: Address) -> T:
    require(index < len(items), f"the address {address} does not exist")
    return items[index]


def _check_shapes(
    sent: Sequence[Dim | None] | None, received: Sequence[int | None] | None, source: Address, target: Address
) -> None:
    if sent is not None and received is not None:
        pairs = zip(sent, received, strict=False)
        fits = len(sent) == len(received) and all(a is None or b is None or equal(a, b) for a, b in pairs)
        require(
            fits, f"output {source} has the shape {list(sent)}, but input {target} takes {list(received)}"
        )


def _dependency_order(count: int, connections: Sequence[tuple[Address, Address]]) -> list[int]:
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter(dict.fromkeys(range(count), ()))
    for source, target in connections:
        sorter.add(target.model, source.model)
    try:
        return list(sorter.static_order())
    except graphlib.CycleError as error:
        raise ModelError(f"the models {' -> '.join(map(str, error.args[1]))} form a cycle") from None


def _unique_names(models: Sequence[TFLiteModel], ends: set[tuple[int, str]]) -> dict[tuple[int, str], str]:
    """Names that clash get their model's number. The package's own `ends` yield only to each other."""
    keys = dict.fromkeys(
        (index, name)
        for index, model in enumerate(models)
        for name in (*(tensor.name for tensor in model.subgraph.tensors), *model.variables)
    )
    among_all, among_ends = Counter(name for _, name in keys), Counter(name for _, name in ends)
    names: dict[tuple[int, str], str] = {}
    for index, name in keys:
        unique = name
        if (among_ends if (index, name) in ends else among_all)[name] > 1:
            while unique in among_all:
                unique = f"{index}:{unique}"
            among_all[unique] = 1
        names[index, name] = unique
    return names
