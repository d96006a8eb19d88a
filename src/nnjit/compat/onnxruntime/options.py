"""Options of sessions and runs. Those that only tune ONNX Runtime's insides are kept, and do nothing."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NoReturn

from nnjit import UnsupportedError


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

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} has no entry {key!r}")
        return self._entries[key]


@dataclass(slots=True)
class RunOptions(_Options):
    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    add_run_config_entry, get_run_config_entry = _Options._add_entry, _Options._get_entry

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

    add_session_config_entry, get_session_config_entry = _Options._add_entry, _Options._get_entry

    def add_free_dimension_override_by_name(self, dim_name: str, dim_value: int) -> None:
        self._sizes[dim_name] = dim_value

    def add_free_dimension_override_by_denotation(self, dim_denotation: str, dim_value: int) -> NoReturn:
        raise UnsupportedError("nnjit ignores denotations. Use add_free_dimension_override_by_name")

    def register_custom_ops_library(self, library_name: str) -> NoReturn:
        raise UnsupportedError("nnjit loads no native operators. See nnjit.load(..., custom_ops=...)")

    def add_initializer(self, *arguments: object) -> NoReturn:
        raise UnsupportedError("nnjit takes weights only from the model and its external data files")

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer
