"""`InferenceSession`, on a `Network`."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

import nnjit
from nnjit.compat.onnxruntime.binding import IOBinding
from nnjit.compat.onnxruntime.options import RunOptions, SessionOptions
from nnjit.compat.onnxruntime.providers import (
    OptionList,
    ProviderList,
    Providers,
    backends_for,
    choose_providers,
    device_for,
)
from nnjit.compat.onnxruntime.values import NodeArg, OrtValue
from nnjit.lazy import cached_property


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: ProviderList = None,
        provider_options: OptionList = None,
        **tuning: object,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, got {type(path_or_bytes).__name__}")
        self._model, self._options = path_or_bytes, sess_options or SessionOptions()
        # Libraries read ONNX Runtime's `_model_path`, `_providers` and `_provider_options`.
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        if self._options.optimized_model_filepath:
            message = "optimized_model_filepath is not written: nnjit keeps compiled models in its own cache"
            warnings.warn(message, nnjit.Warning, stacklevel=2)
        self.set_providers(providers, provider_options)

    def set_providers(self, providers: ProviderList = None, provider_options: OptionList = None) -> None:
        chosen = choose_providers(providers, provider_options)
        threads = max(self._options.intra_op_num_threads, 0) or None
        network = nnjit.load(self._complete_model(), backends_for(chosen), threads)
        network.profiler.enabled = self._options.enable_profiling
        self._use(network, chosen)

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> Providers:
        return self._provider_options

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._describe(self._network.graph.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        header = self._network.graph.header
        fields = "producer_name", "graph_name", "graph_doc_string", "domain", "doc_string", "model_version"
        return ModelMetadata(*[header[name] for name in fields] + [dict(header["metadata_props"])])

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        for value in input_feed.values():
            if type(value) is not np.ndarray or self._string_inputs:
                input_feed = self._unwrap(input_feed)
                break
        if not run_options and (not output_names or output_names == self._output_names):
            results = self._network.run(input_feed)
            if len(results) == len(self._output_names):  # A model may list an output twice.
                return [*results.values()]
            return [results[name] for name in self._output_names]
        names, results = self._check(output_names, run_options), self._run(input_feed, run_options)
        return [results[name] for name in names]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Calls `callback(outputs, user_data, error)` when the run ends. `error` is empty on success."""

        def finish(future: Future[dict[str, Any]]) -> None:
            try:
                names, results = self._check(output_names, run_options), future.result()
            except Exception as error:
                callback([], user_data, str(error) or repr(error))
            else:
                callback([results[name] for name in names], user_data, "")

        try:
            cancel = run_options._cancel if run_options else None
            self._network.submit(self._unwrap(input_feed), cancel=cancel).add_done_callback(finish)
        except nnjit.InputError as error:
            callback([], user_data, str(error))

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._run(run_options)

    def end_profiling(self) -> str:
        """The path of the Chrome trace that this writes, or "" if profiling is off."""
        profiler = self._network.profiler
        if not profiler.enabled:
            return ""
        profiler.enabled = False
        now = time.strftime("%Y-%m-%d_%H-%M-%S")
        path = f"{self._options.profile_file_prefix}_{now}_{self._network.id}.json"
        profiler.save(path)
        return path

    def disable_fallback(self) -> None:
        """A session never changes its providers by itself."""

    enable_fallback = disable_fallback

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An earlier version's pickle has less, and the providers' options in `_providers`."""
        vars(self).update(state)
        self._use(state["_network"], state.get("_provider_options", state["_providers"]))

    def _use(self, network: nnjit.Network, providers: Providers) -> None:
        self._providers, self._provider_options = list(providers), providers
        self._network, self._device = network, device_for(providers)
        self._inputs, self._outputs = self._describe(network.inputs), self._describe(network.outputs)
        self._output_names = [info.name for info in network.outputs]
        self._output_types = {info.name: info.dtype for info in network.outputs}
        self._string_inputs = [i.name for i in network.inputs if i.dtype.hasobject and i.kind == "tensor"]

    @cached_property
    def _input_names(self) -> list[str]:
        return [arg.name for arg in (*self._inputs, *self.get_overridable_initializers())]

    def _complete_model(self) -> Any:
        """Return the model, with any weights that the options supply."""
        if not (self._options._initializers or self._options._files):
            return self._model
        from nnjit.compat.onnxruntime.initializers import with_initializers  # It imports `onnx`, slowly.

        arrays = {name: value.numpy() for name, value in self._options._initializers.items()}
        return with_initializers(self._model, arrays, self._options._files)

    def _run(self, feed: Mapping[str, Any], options: RunOptions | None, out: Any = None) -> dict[str, Any]:
        try:
            return self._network.run(feed, out=out, cancel=options._cancel if options else None)
        except nnjit.StateError:
            _check_not_terminated(options)
            raise

    def _describe(self, infos: Sequence[nnjit.TensorInfo]) -> list[NodeArg]:
        return [NodeArg._of(info, self._options._sizes) for info in infos]

    def _unwrap(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The feed as `Network.run` takes it. Any object counts as its text, as a NaN from pandas does."""
        items = {
            name: value._usable_on(self._device) if isinstance(value, OrtValue) else value
            for name, value in feed.items()
        }
        for name in self._string_inputs:
            if isinstance(array := items.get(name), np.ndarray) and array.dtype.hasobject:
                items[name] = np.array([*map(str, array.flat)], object).reshape(array.shape)
        return items

    def _check(self, output_names: Sequence[str] | None, run_options: RunOptions | None) -> Sequence[str]:
        _check_not_terminated(run_options)
        for name in output_names or ():
            if name not in self._output_names:
                raise nnjit.InputError(f"the model has no output {name!r}; it has {self._output_names}")
        return output_names or self._output_names


def _check_not_terminated(run_options: RunOptions | None) -> None:
    if run_options and run_options.terminate:
        raise nnjit.Error("the run was ended by RunOptions.terminate")
