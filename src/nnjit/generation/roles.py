"""Finds what each input and output of a language model is for."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnjit.errors import UnsupportedError
from nnjit.types import Array, Description, Request, TensorInfo, is_float, is_integer


class Roles:
    """The ports of a decoder whose cache is [batch, heads, positions, features]."""

    def __init__(self, description: Description, config: Mapping[str, Any], label: str) -> None:
        self._config = config
        self.pasts, presents = (
            [info for info in side if is_float(info.dtype) and len(info.shape or ()) == 4]
            for side in (description.inputs, description.outputs)
        )
        others = [info for info in description.inputs if info not in self.pasts]
        matrices = [info for info in others if is_integer(info.dtype) and len(info.shape or ()) == 2]
        self._mask = next((info for info in matrices if "mask" in info.name), None)
        self.mask = self._mask and self._mask.name
        self._positions = next((info for info in matrices if "position" in info.name), None)
        self._has_past = next((info for info in others if info.dtype == np.bool_), None)
        tokens = [info for info in others if info not in (self._mask, self._positions, self._has_past)]
        logits = [info for info in description.outputs if is_float(info.dtype) and len(info.shape or ()) == 3]

        problem = None
        if len(tokens) != 1 or tokens[0] not in matrices:
            problem = (
                f"one input must be the tokens, of [batch, length], but it has {[x.name for x in tokens]}"
            )
        elif not logits:
            problem = "no output has the form of logits, [batch, length, vocabulary]"
        elif not self.pasts or len(self.pasts) != len(presents):
            problem = f"it must take and return its cache, but has {len(self.pasts)} and {len(presents)}"
        elif any(info.shape and info.shape[2] is not None for info in self.pasts):
            problem = "its cache has a fixed length"
        if problem:
            raise UnsupportedError(f"{label} is no decoder with a layout that nnjit knows: {problem}")
        self._tokens, self.logits = tokens[0], next((x for x in logits if "logit" in x.name), logits[0])
        carried = _paired(presents, self.pasts)
        outputs = self.logits.name, *(name for name, _ in carried)
        self.request = Request.default(description)._replace(
            outputs=outputs, carried=carried, last_rows=(self.logits.name,)
        )

    def feed(self, tokens: Array, start: int) -> dict[str, Array]:
        """Return the inputs, other than the cache, for tokens that follow `start` others."""
        end = start + len(tokens)
        inputs = {self._tokens.name: tokens.astype(self._tokens.dtype)[None]}
        if self._mask:
            inputs[self._mask.name] = np.ones((1, end), self._mask.dtype)
        if self._positions:
            inputs[self._positions.name] = np.arange(start, end, dtype=self._positions.dtype)[None]
        if self._has_past:
            inputs[self._has_past.name] = np.full([1] * len(self._has_past.shape or ()), start > 0)
        return inputs

    def empty_past(self, info: TensorInfo) -> Array | None:
        """Return a cache of no positions, if the model or its configuration gives the other sizes."""
        assert info.shape
        heads = info.shape[1] or self._config.get("num_key_value_heads")
        features = info.shape[3] or self._config.get("head_size") or self._config.get("head_dim")
        return np.zeros((1, heads, 0, features), info.dtype) if heads and features else None


def _paired(presents: Sequence[TensorInfo], pasts: Sequence[TensorInfo]) -> tuple[tuple[str, str], ...]:
    """Pair by the layer's number and by key or value, if the names have those, and else by order."""

    def role(info: TensorInfo) -> tuple[Any, ...]:
        kinds = re.findall("key|value", info.name.replace("key_values", ""))
        return *re.findall(r"\d+", info.name), *kinds

    by_role = {role(info): info for info in pasts}
    if len(by_role) == len(pasts) and by_role.keys() == {*map(role, presents)}:
        pasts = [by_role[role(info)] for info in presents]
    return tuple((result.name, given.name) for result, given in zip(presents, pasts, strict=True))
