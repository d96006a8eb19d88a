"""Options of sessions and runs. Those that only tune ONNX Runtime's insides are kept, and do nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from threading import Event
from typing import Any, NoReturn, TypeAlias

from nnjit import InputError, UnsupportedError
from nnjit.compat.onnxruntime.values import OrtValue

_State: TypeAlias = tuple[None, dict[str, Any]]
"""What `pickle` keeps of an object with slots."""


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class _Options:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict)

    def __setstate__(self, state: _State) -> None:
        """Options that an earlier version's pickle lacks take their defaults."""
        type(self).__init__(self)
        for name, value in state[1].items():
            setattr(self, name, value)

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} has no entry {key!r}")
        return self._entries[key]


@dataclass(slots=True)
class RunOptions(_Options):
    only_execute_path_to_fetches: bool = False
    _cancel: Event = field(default_factory=Event)

    add_run_config_entry, get_run_config_entry = _Options._add_entry, _Options._get_entry

    @property
    def terminate(self) -> bool:
        """Setting it, from any thread, ends the runs that were given these options."""
        return self._cancel.is_set()

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._cancel.set() if value else self._cancel.clear()

    def __getstate__(self) -> _State:
        values = {x.name: getattr(self, x.name) for x in fields(self) if x.name != "_cancel"}
        return None, {**values, "terminate": self.terminate}

    def add_active_adapter(self, adapter: object) -> NoReturn:
        raise UnsupportedError("nnjit has no LoRA adapters. Merge the adapter into the model")


@dataclass(slots=True)
class SessionOptions(_Options):
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _sizes: dict[str, int] = field(default_factory=dict)
    _initializers: dict[str, OrtValue] = field(default_factory=dict)
    _files: dict[str, memoryview] = field(default_factory=dict)

    add_session_config_entry, get_session_config_entry = _Options._add_entry, _Options._get_entry

    def add_free_dimension_override_by_name(self, dim_name: str, dim_value: int) -> None:
        self._sizes[dim_name] = dim_value

    def add_free_dimension_override_by_denotation(self, dim_denotation: str, dim_value: int) -> NoReturn:
        raise UnsupportedError("nnjit ignores denotations. Use add_free_dimension_override_by_name")

    def register_custom_ops_library(self, library_name: str) -> NoReturn:
        raise UnsupportedError("nnjit loads no native operators. See nnjit.load(..., custom_ops=...)")

    def add_initializer(self, name: str, ort_value: OrtValue) -> None:
        """Use this tensor for the model's initializer `name`. A session reads it once, as it starts."""
        if name in self._initializers:
            raise InputError(f"an initializer {name!r} has already been added")
        self._initializers[name] = ort_value

    def add_external_initializers(self, names: Sequence[str], ort_values: Sequence[OrtValue]) -> None:
        for name, value in zip(names, ort_values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = memoryview(buffer).cast("B")[:length]
