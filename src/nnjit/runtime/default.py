"""`nnjit.load`, and the runtime behind it."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence

from nnjit.compiler.formats.model import CustomOp
from nnjit.plan.compiler import Precision
from nnjit.runtime.loading.options import LoadOptions
from nnjit.runtime.network import Network
from nnjit.runtime.running.engine import Engine
from nnjit.runtime.runtime import ModelLike, Runtime


class _DefaultRuntime(Runtime):
    """Nobody can close it, so a network that its user drops is freed, unless a plug-in expects its hooks."""

    def _start(self) -> None:
        """Looking for plug-ins can wait until a name calls for one."""
        self._networks = weakref.WeakValueDictionary()
        self._with_plugins: dict[int, Network] = {}

    def _add(self, network: Network) -> None:
        super()._add(network)
        if any(backend._fingerprint is None for backend in network._engine.variants.targets.backends):
            self._with_plugins[network.id] = network

    def _remove(self, engine: Engine) -> None:
        super()._remove(engine)
        self._with_plugins.pop(engine.number, None)


_default: dict[None, Runtime] = {}
"""A dictionary, whose `setdefault` settles a race without a lock."""


def load(
    model: ModelLike,
    backends: Sequence[str] | None = None,
    threads: int | None = None,
    precision: Precision | None = None,
    *,
    hints: Mapping[str, str] | None = None,
    custom_ops: Mapping[str, CustomOp] | None = None,
    signature: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Network:
    """`Runtime.load` on a runtime that is made on first use."""
    options = LoadOptions.of(backends, threads, precision, hints, custom_ops, signature, shapes)
    return load_with(model, options)


def load_with(model: object, options: LoadOptions) -> Network:
    runtime = _default.get(None) or _default.setdefault(None, _DefaultRuntime())
    return runtime._load(model, options)
