"""Drop-ins for other runtimes' Python packages: `onnxruntime`, `litert` and `pyarmnn`.

Each makes public only names that the real package has. Of the modules within them, only `errors` is public.
"""

import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType

import nnjit

__all__ = ["install"]

_STAND_INS = {
    "onnxruntime": "onnxruntime",
    "onnxruntime.capi.onnxruntime_inference_collection": "onnxruntime",
    "onnxruntime.capi.onnxruntime_pybind11_state": "onnxruntime.errors",
    "ai_edge_litert.interpreter": "litert",
    "tflite_runtime.interpreter": "litert",
    "pyarmnn": "pyarmnn",
}


def install() -> None:
    """Make later imports of those packages give the drop-ins, whether or not they are installed."""
    modules = {name: importlib.import_module(f"{__name__}.{ours}") for name, ours in _STAND_INS.items()}
    taken = {
        name.partition(".")[0] for name, ours in modules.items() if sys.modules.get(name) not in (None, ours)
    }
    for package in sorted(taken):
        message = f"{package} is already imported, and code that imported it keeps it. Call install() earlier"
        warnings.warn(message, nnjit.Warning, stacklevel=2)
    for name, module in modules.items():
        _register(name, module)


def _register(name: str, module: ModuleType) -> None:
    sys.modules[name] = module
    package, _, attribute = name.rpartition(".")
    if package:
        try:  # A real package stays, for its other modules.
            parent = importlib.import_module(package)
        except ImportError:
            parent = importlib.util.module_from_spec(ModuleSpec(package, None, is_package=True))
            _register(package, parent)
        setattr(parent, attribute, module)
