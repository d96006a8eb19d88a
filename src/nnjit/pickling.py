"""Pickling of networks, as the model's bytes and `load`'s options.

Stored pickles name the functions here, so their names and parameters never change.
"""

from __future__ import annotations

import copyreg
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nnjit.runtime import source
from nnjit.runtime.image import Image, aligned_copy
from nnjit.runtime.network import Network
from nnjit.runtime.runtime import load_with
from nnjit.runtime.saved import SavedModel
from nnjit.types import Quantization, TensorInfo


def restore_1(label: str, model: bytes, external: Mapping[str, bytes], options: Mapping[str, Any]) -> Network:
    """Load a pickled network of version 1, on the default runtime."""
    quantizations = {name: Quantization(*fields) for name, fields in options["quantizations"].items()}
    files = source.Files(
        label, source.Snapshot(model), None, {n: source.Snapshot(x) for n, x in external.items()}
    )
    return load_with(files, source.LoadOptions(**{**options, "quantizations": quantizations}))


def restore_saved_1(label: str, content: bytes, options: Mapping[str, Any]) -> Network:
    """Load a pickled network that came from a saved model. Like any pickle, it is trusted."""
    model = SavedModel(label, lambda: Image.of(aligned_copy(np.frombuffer(content, np.uint8))))
    return load_with(model, source.LoadOptions(**options))


def _reduce(network: Network) -> tuple[Any, ...]:
    network._gate.check()
    model, options = network._source, network._options._asdict()
    del options["first_request"]
    if isinstance(model, SavedModel):
        return restore_saved_1, (model.label, model.content(), options)
    options["quantizations"] = {name: [*vars(q).values()] for name, q in options["quantizations"].items()}
    external = {name: bytes(snapshot.read()) for name, snapshot in model.external.items()}
    return restore_1, (model.label, bytes(model.main.read()), external, options)


copyreg.pickle(Network, _reduce)


class _Options0(NamedTuple):
    """The options in a pickle of version 0."""

    backends: Any
    threads: Any
    precision: Any
    hints: Any
    custom_ops: Any
    signature: Any
    shapes: Any
    quantizations: Any


class _Files0(NamedTuple):
    label: str
    main: bytes
    folder: None
    external: Mapping[str, bytes]


def _restore_0(files: _Files0, options: _Options0) -> Network:
    quantizations = {name: [*vars(q).values()] for name, q in options.quantizations.items()}
    return restore_1(
        files.label, files.main, files.external, options._asdict() | {"quantizations": quantizations}
    )


_VERSION_0: dict[str, dict[str, Any]] = {
    "formats": {},
    "formats.model": {"Quantization": Quantization, "TensorInfo": TensorInfo},
    "runtime.default": {"load_with": _restore_0},
    "runtime.loading": {},
    "runtime.loading.options": {"LoadOptions": _Options0},
    "runtime.loading.snapshot": {"Snapshot": type("Snapshot", (), {"of_bytes": bytes})},
    "runtime.loading.source": {"Files": _Files0},
}
"""The modules that such a pickle names, which are gone."""

for _name, _members in _VERSION_0.items():
    sys.modules[f"nnjit.{_name}"] = _module = type(sys)(f"nnjit.{_name}")
    vars(_module).update(_members)
