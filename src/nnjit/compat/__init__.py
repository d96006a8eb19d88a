"""Drop-ins for other runtimes' Python packages: `onnxruntime`, `litert`, `pyarmnn` and `onert`.

Each makes public only names that the real package has, or for PyArmNN the C++ runtime behind it.
"""

import sys
import warnings

import nnjit
from nnjit.compat import _finder

__all__ = ["install"]


def install() -> None:
    """Make later imports of those packages give the drop-ins, whether or not they are installed."""
    if _finder.FINDER in sys.meta_path:
        return
    sys.meta_path.insert(0, _finder.FINDER)
    for package in _finder.replace_imported():
        message = f"{package} is already imported, and code that imported it keeps it. Call install() earlier"
        warnings.warn(message, nnjit.Warning, stacklevel=2)
