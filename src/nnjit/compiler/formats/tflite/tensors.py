"""A tensor of the file, and the decoding of its stored content."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from nnjit import limits
from nnjit.compiler.formats.tflite.sparse import Sparsity
from nnjit.compiler.graph import Array, DType, is_integer
from nnjit.errors import UnsupportedError, require
from nnjit.lazy import cached_property, importing
from nnjit.types import Quantization, TensorInfo

_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}
_EXTENSION_TYPES = (*_PACKED_BITS, "bfloat16", "float8_e4m3fn", "float8_e5m2")


def dtype_named(name: str) -> DType:
    if name in _EXTENSION_TYPES:
        with importing:
            import ml_dtypes

        scalar: type = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    if name in ("string", "resource"):  # A resource is the name of a variable or a table.
        return np.dtype(object)
    if name == "bool" or name.startswith(("float", "int", "uint", "complex")):
        return np.dtype(name)
    raise UnsupportedError(f"tensors of type {name}")


@dataclass(frozen=True)
class Blocks:
    """Blockwise quantisation: two other tensors hold a scale and a zero point for each block."""

    shape: tuple[int, ...]
    scales: Tensor
    zero_points: Tensor | None


@dataclass(frozen=True, eq=False)
class Tensor:
    index: int
    name: str
    type_name: str
    shape: tuple[int, ...]
    """As recorded. Only an input's, a variable's and a constant's can be trusted."""
    signature: tuple[int, ...]
    """The shape with -1 for each dynamic dimension."""
    has_rank: bool
    quantization: Quantization | None
    is_variable: bool
    data: memoryview
    sparsity: Sparsity | None
    encoding: str | None
    """A way of storing the content that nnjit does not decode."""
    blocks: Blocks | None = None

    @cached_property
    def dtype(self) -> DType:
        return dtype_named(self.type_name)

    @property
    def is_quantized(self) -> bool:
        """Whether its integers stand for real numbers. Wide ones do only where an operator says so."""
        return self.quantization is not None and is_integer(self.dtype) and self.dtype.itemsize <= 2

    @property
    def is_constant(self) -> bool:
        return len(self.data) > 0

    @property
    def zero(self) -> Array:
        """The stored number that stands for 0."""
        if self.dtype.hasobject:
            return np.array("", object)
        zero_point = self.quantization.zero_point if self.quantization and self.is_quantized else 0
        return np.asarray(np.ravel(zero_point)[0]).astype(self.dtype)

    @property
    def info(self) -> TensorInfo:
        shape = tuple(None if size < 0 else size for size in self.signature)
        # Training leaves a quantisation on some floats.
        quantization = self.quantization if is_integer(self.dtype) else None
        return TensorInfo(
            self.name, shape, self.dtype, quantization, (None,) * len(shape), self.index, self.shape
        )

    @cached_property
    def content(self) -> Array:
        """A constant's elements; for a variable without data, zeros. In LiteRT, those of uint8 are raw."""
        subject = f"tensor {self.name!r}"
        require(min(self.shape, default=0) >= 0, f"{subject} has the shape {list(self.shape)}")
        if self.sparsity or not self.is_constant:
            limits.FOLDED_BYTES.check(math.prod(max(n, 1) for n in self.shape) * self.dtype.itemsize, subject)
        if not self.is_constant:
            return np.full(self.shape, 0 if self.dtype == np.uint8 else self.zero, self.dtype)
        if self.sparsity:
            positions = self.sparsity.positions(self.shape, len(self.data) * 8 // self._bits)
            dense = np.zeros(self.shape, self.dtype)
            dense.reshape(-1)[positions] = self._elements(len(positions))
            return dense
        return self._elements(math.prod(self.shape)).reshape(self.shape)

    @property
    def _bits(self) -> int:
        return _PACKED_BITS.get(self.type_name, 8 * self.dtype.itemsize)

    def _elements(self, count: int) -> Array:
        if self.type_name == "string":
            return self._strings(count)
        needed, held = (count * self._bits + 7) // 8, len(self.data)
        require(needed <= held, f"tensor {self.name!r} needs {needed:,} bytes, but its buffer has {held:,}")
        raw = np.frombuffer(self.data, np.uint8, needed)
        if self._bits < 8:
            # The first element is in the lowest bits. Move each to the top, so that its sign extends.
            shifts = np.arange(8 - self._bits, -1, -self._bits, dtype=np.uint8)
            tops = (raw[:, None] << shifts).view(np.uint8 if self.type_name == "uint4" else np.int8)
            return np.asarray(tops >> (8 - self._bits)).reshape(-1)[:count].astype(self.dtype)
        return raw != 0 if self.dtype == np.bool_ else np.require(raw.view(self.dtype), requirements="A")

    def _strings(self, count: int) -> Array:
        """The buffer holds a count, each string's offset, the end of the last, and then the bytes."""
        problem = f"tensor {self.name!r} does not hold {count} strings"
        require(4 * (count + 2) <= len(self.data), problem)
        stated, *offsets = np.frombuffer(self.data, "<u4", count + 2).tolist()
        require(stated == count and offsets == sorted(offsets) and offsets[-1] <= len(self.data), problem)
        return np.array(
            [bytes(self.data[a:b]).decode(errors="replace") for a, b in pairwise(offsets)], object
        )
