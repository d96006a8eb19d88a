"""Runs at the start of each Python process under `python -m nnjit.compat`."""

import importlib.util
import os
import sys
from importlib.machinery import PathFinder


def _run(name: str, folders: list[str]) -> None:
    """Import a module from these folders, if it is there, without importing its package."""
    spec = PathFinder.find_spec(name, folders)
    if spec and spec.loader:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


_HERE, _FINDER = os.path.dirname(__file__), "nnjit.compat._finder"

if importlib.util.find_spec("nnjit"):  # A child may be another Python.
    # The package would import NumPy, before the program can set NumPy's environment variables.
    _run(_FINDER, [os.path.dirname(_HERE)])
    sys.meta_path.insert(0, sys.modules[_FINDER].FINDER)

_run(__name__, [folder for folder in sys.path if folder != _HERE])  # The one that this module hides.
