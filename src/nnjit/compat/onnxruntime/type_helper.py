"""What Optimum imports from `onnxruntime.transformers.io_binding_helper`."""

import importlib
from typing import Any

from nnjit.compat.onnxruntime.values import dtype_named

__all__ = ["TypeHelper"]


class TypeHelper:
    """Converts a `NodeArg`'s type, such as "tensor(float)"."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return dtype_named(ort_type).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return getattr(importlib.import_module("torch"), dtype_named(ort_type).name)
