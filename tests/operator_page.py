"""Writes docs/operators.md from the importers' tables: `python -m tests.operator_page`."""

import textwrap
from pathlib import Path

import onnx

from nnjit.compiler.formats import onnx as onnx_format
from nnjit.compiler.formats import tflite
from nnjit.compiler.formats.tflite import schema

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
NOT_OPERATORS = {"CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}

LEFT_OUT = {
    "Whole searches": [
        f"com.microsoft.{name}" for name in ("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch")
    ],
    "Sparse tensors": ["com.microsoft.SparseToDenseMatMul"],
    "A sample for authors of operators": ["com.microsoft.SampleOp"],
}
"""ONNX Runtime's CPU kernels that nnjit lacks on purpose. A test holds it to all the others."""

TEMPLATE = """\
# Operators

`python -m tests.operator_page` writes this page from the code and from onnx {version}. A model that needs
anything else gets one `UnsupportedError` that lists all of it, and `custom_ops` can supply what is missing.
`net.placement` says which backend runs each node. [Model formats](formats.md) has the details of each format.

## ONNX

{onnx}

### Left out of ONNX Runtime's

nnjit has every other operator that ONNX Runtime has a CPU kernel for in `ai.onnx`, `ai.onnx.ml` and
`com.microsoft`. It lacks the domain `com.microsoft.nchwc`, which ONNX Runtime writes when it saves a model
at its highest level of optimisation: save it at the extended level, or load the original.

| Kind | Operators |
| --- | --- |
{left_out}

## TFLite and Circle

{tflite}
"""


def section(title, names):
    return f"### {title} ({len(names)})\n\n" + textwrap.fill(
        " ".join(f"`{name}`" for name in sorted(names)), 110
    )


def page():
    built_in = onnx_format.supported_operators()
    rest = [s for s in onnx.defs.get_all_schemas() if s.name not in built_in.get(s.domain, ())]
    inlined = [s for s in rest if s.has_function or s.has_context_dependent_function]
    lacking = [f"{s.domain}.{s.name}".lstrip(".") for s in rest if s not in inlined]
    onnx_sections = [
        *(section(f"Built in: {domain or 'ai.onnx'}", names) for domain, names in built_in.items()),
        section("Inlined from ONNX's function bodies", [s.name for s in inlined]),
        section("Not implemented", lacking),
    ]
    titles = {"builtin": "Builtin", "circle": "Circle only", "custom": "Custom"}
    tflite_sections = [section(titles[kind], names) for kind, names in tflite.supported_operators().items()]
    rows = [f"| {kind} | {' '.join(f'`{name}`' for name in names)} |" for kind, names in LEFT_OUT.items()]
    absent = {*schema.OPERATORS.values()} - {*tflite.supported_operators()["builtin"]} - NOT_OPERATORS
    tflite_sections.append(section("Builtins for which neither nnjit nor LiteRT has a kernel", absent))
    return TEMPLATE.format(
        version=release(),
        left_out="\n".join(rows),
        onnx="\n\n".join(onnx_sections),
        tflite="\n\n".join(tflite_sections),
    )


def release():
    return ".".join(onnx.__version__.split(".")[:2])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
