"""The example inputs that steer a build: a run's own, or likely ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nnjit.compiler.formats.model import TensorInfo
from nnjit.compiler.formats.tracing import Example
from nnjit.runtime.loading.source import Description
from nnjit.runtime.variants.request import Family, Pattern, Request, fits, flat_names

_GUESSED_SIZE = 96


def family_of(request: Request, examples: Sequence[Example]) -> Family:
    patterns = [tuple(None if i in e.open_axes else n for i, n in enumerate(e.shape)) for e in examples]
    return Family(request, tuple(patterns))


def real_examples(description: Description, request: Request, arrays: Sequence[Any]) -> list[Example]:
    """An axis that the model declares fixed stays fixed, at the size that it now has."""
    declared = {info.name: info.shape for info in (*description.inputs, *description.overridable)}
    examples = []
    for name, array in zip(flat_names(request.inputs, request.structure), arrays, strict=True):
        pattern = declared.get(name, ())
        pattern = (None,) * len(array.shape) if pattern is None else pattern
        axes = [i for i, size in enumerate(pattern) if size is None and len(pattern) == len(array.shape)]
        examples.append(Example(array.dtype, array.shape, frozenset(axes), content=array))
    return examples


def guessed_examples(description: Description, *, blind: bool = False) -> list[Example] | None:
    """Likely inputs, with no content; `None` if not even their ranks are known.

    With `blind`, every open size counts as made up, so that no result's shape comes to rest on one.
    """
    if any(info.shape is None or info.kind == "sequence" for info in description.inputs):
        return None
    labelled: dict[str, int] = {}
    examples = [_guess(info, labelled, blind) for info in description.inputs]
    return examples + [Example(content.dtype, content.shape) for content in description.variables.values()]


def _guess(info: TensorInfo, labelled: dict[str, int], blind: bool) -> Example:
    pattern: Pattern = info.shape or ()
    stored = info.default_shape if info.default_shape and fits(info.default_shape, pattern) else None
    labels = dict(enumerate(info.dim_names))
    shape, guessed = [], set()
    for axis, size in enumerate(pattern):
        if size is None:
            likely = None if blind else stored[axis] if stored else 1 if axis == 0 else None
            size = likely or _GUESSED_SIZE
            if (label := labels.get(axis)) and label.isidentifier():
                size = labelled.setdefault(label, size)
            if size != likely:
                guessed.add(axis)
        shape.append(size)
    open_axes = frozenset(axis for axis, size in enumerate(pattern) if size is None)
    return Example(info.dtype, tuple(shape), open_axes, frozenset(guessed))
