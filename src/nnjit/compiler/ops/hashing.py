"""Hashing."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import Array, Op, TensorType


@dataclass(frozen=True)
class MurmurHash(Op):
    """The 32-bit MurmurHash3 of each element's bytes: little-endian for a number, and UTF-8 for a string."""

    seed: int

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(np.dtype(np.uint32), x.shape)

    def reference(self, x: Array) -> Array:
        if x.dtype.kind == "O":
            keys = [text.encode() for text in x.flat]
            lengths, padded = np.array([len(key) for key in keys], np.uint32), np.array(keys, bytes)
        else:
            lengths, padded = np.full(x.size, x.itemsize, np.uint32), np.ascontiguousarray(x).reshape(-1)
        data = padded.view(np.uint8).reshape(x.size, padded.itemsize)
        hashes = np.full(x.size, self.seed, np.uint32)
        for index, word in enumerate(np.pad(data, [(0, 0), (0, -padded.itemsize % 4)]).view("<u4").T):
            hashes ^= _rotated(word * 0xCC9E2D51, 15) * 0x1B873593  # Zeros past a key's end change nothing.
            hashes = np.where(lengths // 4 > index, _rotated(hashes, 13) * 5 + 0xE6546B64, hashes)
        hashes ^= lengths
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            hashes = (hashes ^ hashes >> shift) * factor
        return hashes.reshape(x.shape)


def _rotated(x: Array, bits: int) -> Array:
    return x << bits | x >> (32 - bits)
