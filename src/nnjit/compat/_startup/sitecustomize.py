"""Runs at the start of each Python process under `python -m nnjit.compat`.

nnjit is imported only with the first package that it replaces, because it imports NumPy, and a program may
set NumPy's environment variables first.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

PACKAGES = {"ai_edge_litert", "onert", "onnxruntime", "pyarmnn", "tflite_runtime"}


class _InstallOnDemand:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in PACKAGES or not importlib.util.find_spec("nnjit"):  # A child may be another Python.
            return None
        from nnjit.compat import install

        install()
        sys.meta_path.remove(self)
        return importlib.util.find_spec(name)


def _run_hidden_sitecustomize() -> None:
    """Run the module of this name that Python would have found without this one."""
    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec(__name__, [folder for folder in sys.path if folder != here])
    if spec and spec.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


sys.meta_path.insert(0, _InstallOnDemand())
_run_hidden_sitecustomize()
