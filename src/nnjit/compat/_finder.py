"""The import hook that gives a drop-in under a real package's name.

Only the modules in `_STAND_INS` are replaced. The rest of an installed package, such as ONNX Runtime's
quantisation tools, still imports, and its own imports give the real modules, whose insides it relies on.

Every process under `python -m nnjit.compat` loads this file as it starts, so it imports nothing of nnjit's.
"""

import builtins
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from threading import RLock
from types import ModuleType
from typing import Any

_STAND_INS = {
    "onnxruntime": "onnxruntime",
    "onnxruntime.capi.onnxruntime_inference_collection": "onnxruntime",
    "onnxruntime.capi.onnxruntime_pybind11_state": "onnxruntime.errors",
    "ai_edge_litert.interpreter": "litert",
    "tflite_runtime.interpreter": "litert",
    "pyarmnn": "pyarmnn",
    "onert": "onert",
    "onert.infer": "onert.infer",
    "onert.native.libnnfw_api_pybind": "onert.native",
    "onert.native.libnnfw_api_pybind.exception": "onert.errors",
}
_SUBSTITUTES = {"onnxruntime.transformers.io_binding_helper": "onnxruntime.type_helper"}
"""These serve only where the real module, which has more, is not installed."""
_PACKAGES = {name.partition(".")[0] for name in _STAND_INS}

_real_modules: dict[str, ModuleType] = {}
_loading = RLock()


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in _PACKAGES:
            return None
        real, replaced = _real_spec(name, path), _STAND_INS | _SUBSTITUTES
        if real and name not in _STAND_INS:
            return real
        is_package = any(other.startswith(f"{name}.") for other in replaced)
        if name not in replaced:
            return ModuleSpec(name, None, is_package=True) if is_package else None
        spec = ModuleSpec(name, _StandInLoader(replaced[name]), is_package=is_package)  # type: ignore[arg-type]
        # onert's native module cannot load beside its stand-ins, so the rest of that package stays hidden.
        if real and is_package and name != "onert":
            spec.submodule_search_locations = real.submodule_search_locations or []
        return spec


FINDER = _Finder()


class _StandInLoader:
    """Fills a module with a drop-in's public names. Its base would be `importlib.abc`'s, a slow import."""

    def __init__(self, drop_in: str) -> None:
        self._drop_in = drop_in

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave that to Python."""

    def exec_module(self, module: ModuleType) -> None:
        drop_in = importlib.import_module(f"nnjit.compat.{self._drop_in}")
        names = {*drop_in.__all__, "__all__", "__doc__", "__file__", "__version__"}
        vars(module).update({name: value for name, value in vars(drop_in).items() if name in names})
        for name in _STAND_INS:  # As in the real packages, these are attributes without an import.
            if name.startswith(f"{module.__name__}."):
                importlib.import_module(name)


class _RealLoader(SourceFileLoader):
    """Runs a real package's module with an `import` statement that passes the drop-ins by."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import_real}
        super().exec_module(module)


def replace_imported() -> list[str]:
    """Put the drop-ins in place of the real modules that are already imported, and return their packages."""
    taken = [name for name in _STAND_INS if sys.modules.get(name)]
    _real_modules.update({name: sys.modules.pop(name) for name in taken})
    for name in taken:
        stand_in = importlib.import_module(name)
        for attribute in dir(_real_modules[name]):
            if submodule := sys.modules.get(f"{name}.{attribute}"):
                setattr(stand_in, attribute, submodule)
    return sorted({name.partition(".")[0] for name in taken})


def _real_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, path)
    if spec and isinstance(spec.loader, SourceFileLoader):
        spec.loader = _RealLoader(name, spec.loader.path)
    return spec


def _import_real(*arguments: Any, **keywords: Any) -> ModuleType:
    module = builtins.__import__(*arguments, **keywords)
    return _real_module(module.__name__) if module.__name__ in _STAND_INS else module


def _real_module(name: str) -> ModuleType:
    """Return the module that a drop-in hides. It is loaded at its first use, and is not in `sys.modules`."""
    with _loading:
        if name not in _real_modules:
            package, stand_in = name.rpartition(".")[0], sys.modules[name]
            if not (spec := _real_spec(name, sys.modules[package].__path__ if package else None)):
                return stand_in
            assert spec.loader
            try:
                _real_modules[name] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(_real_modules[name])
            except BaseException:
                _real_modules.pop(name, None)
                raise
            finally:
                sys.modules[name] = stand_in  # An extension module registers itself.
        return _real_modules[name]
