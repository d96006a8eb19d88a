"""The attributes of opsets 1 to 6, renamed to those of later opsets or dropped."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

FIRST_MODERN_OPSET = 7

_HINTS = ("consumed_inputs", "is_test", "output_sequence")
"""They told a runtime what to reuse or to skip. The outputs that a node names say the same."""

_TYPE_NAMES = [
    "UNDEFINED",
    "FLOAT",
    "UINT8",
    "INT8",
    "UINT16",
    "INT16",
    "INT32",
    "INT64",
    "STRING",
    "BOOL",
    "FLOAT16",
    "DOUBLE",
    "UINT32",
    "UINT64",
]


def upgrade_attributes(op: str, version: int, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes of an `ai.onnx` node in their modern form.

    An operator whose meaning changed has a function of its own, in `operators/legacy.py`.
    """
    upgraded = {name: value for name, value in attributes.items() if name not in _HINTS}
    if version >= FIRST_MODERN_OPSET:
        return upgraded
    match op, upgraded:
        case "Cast", {"to": str(name)} if name.upper() in _TYPE_NAMES:
            upgraded["to"] = _TYPE_NAMES.index(name.upper())
        case "Concat", _ if version < 4:
            upgraded.setdefault("axis", 1)
        case "Gemm", {"broadcast": _}:
            del upgraded["broadcast"]
        case "Pad", {"paddings": _}:
            upgraded["pads"] = upgraded.pop("paddings")
        case "Selu", _ if version < 6:
            upgraded = {"alpha": 1.6732, "gamma": 1.0507, **upgraded}
        case "Upsample", {"height_scale": _, "width_scale": _}:
            upgraded["scales"] = (1.0, 1.0, upgraded.pop("height_scale"), upgraded.pop("width_scale"))
    return upgraded
