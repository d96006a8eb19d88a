"""Picks the next token from its logits."""

from __future__ import annotations

import math
from numbers import Real

import numpy as np

from nnjit.errors import BackendError, expect
from nnjit.runtime.source import is_count
from nnjit.types import Array

_NEGLIGIBLE = 20.0
"""A token whose scaled logit is this far below the best is a two-billionth as likely."""


class Sampler:
    """Greedy at temperature 0. Otherwise it draws from the `top_k` likeliest that together reach `top_p`."""

    def __init__(self, temperature: float, top_k: int | None, top_p: float, seed: int | None) -> None:
        is_finite = isinstance(temperature, Real) and 0 <= temperature < math.inf
        expect(is_finite, "temperature", "0 or more", temperature)
        expect(top_k is None or is_count(top_k), "top_k", "at least 1, or None", top_k)
        expect(isinstance(top_p, Real) and 0 < top_p <= 1, "top_p", "above 0 and at most 1", top_p)
        expect(seed is None or seed == 0 or is_count(seed), "seed", "a whole number, or None", seed)
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed) if temperature else None

    def pick(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise BackendError(f"the model gave a logit of {logits[best]}")
        if not self._random:
            return best
        tokens = np.flatnonzero(logits >= float(logits[best]) - _NEGLIGIBLE * self._temperature)
        if self._top_k and self._top_k < len(tokens):
            tokens = tokens[np.argpartition(-logits[tokens], self._top_k - 1)[: self._top_k]]
        if self._top_p < 1:
            tokens = tokens[np.argsort(-logits[tokens])]
        totals = np.exp(
            (logits[tokens].astype(np.float64) - float(logits[best])) / self._temperature
        ).cumsum()
        kept = totals[: np.searchsorted(totals, self._top_p * totals[-1]) + 1]
        return int(tokens[np.searchsorted(kept, self._random.random() * kept[-1])])
