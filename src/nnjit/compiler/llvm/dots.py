"""Dot products of narrow numbers: each 32-bit lane gains the products of the elements packed in it."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.llvm.vector import I16, I32, Element, Vector
from nnjit.host import Target

_U8, _I8 = map(np.dtype, (np.uint8, np.int8))


def byte_operands(target: Target) -> tuple[Element, Element] | None:
    """The types of which `dot` takes four in a word."""
    if _has_vnni(target):
        return _U8, _I8
    return (_I8, _I8) if "dotprod" in target.features else None


def is_fused(target: Target, left: Element) -> bool:
    """Whether `dot` is one instruction, and so needs no spare register."""
    return _has_vnni(target) or target.is_arm or left != I16


def dot(sums: Vector, left: Vector, right: Vector, element: Element) -> Vector:
    """`left` and `right` are full vectors of words; `element` is the type of those in `left`."""
    target, bits = sums.function.target, sums.lanes * 32
    if sums.dtype.kind == "f":
        return _dot_of_bfloat16(sums, f"x86.avx512bf16.dpbf16ps.{bits}", left, right)
    if element == _U8:
        return sums.call(f"x86.avx512.vpdpbusd.{bits}", sums, left.bitcast(_U8), right.bitcast(_I8))
    if element == _I8:
        return sums.call("aarch64.neon.sdot.v4i32.v16i8", sums, right.bitcast(_I8), left.bitcast(_I8))
    left, right = left.bitcast(I16), right.bitcast(I16)
    if _has_vnni(target):
        return sums.call(f"x86.avx512.vpdpwssd.{bits}", sums, left, right)
    if target.is_x86:
        name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
        total = sums + sums.call(f"x86.{name}", left, right)
        return total if bits == 128 else total.settled()  # SSE's loops are not unrolled.
    products = left.cast(I32) * right.cast(I32)
    return sums + (products.shuffle(range(0, left.lanes, 2)) + products.shuffle(range(1, left.lanes, 2)))


def pair_sums(left: Vector, right: Vector) -> Vector:
    """`vpmaddubsw`: uint8 times int8, with neighbours summed in int16. Saturation must be ruled out."""
    name = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[left.lanes]
    return left.bitcast(I16).call(f"x86.{name}", left.bitcast(_U8), right.bitcast(_I8))


def add_pairs(sums: Vector, pairs: Vector) -> Vector:
    return dot(sums, pairs, pairs.like(1), I16)


def add_long_product(sums: Vector, left: Vector, right: Vector, half: int) -> Vector:
    """`smlal` or `smlal2`: four int16 times the lower or upper half of eight."""
    lanes = range(half * sums.lanes, (half + 1) * sums.lanes)
    return sums + sums.call("aarch64.neon.smull.v4i32", right.shuffle(lanes), left)


def add_square_product(sums: Vector, rows: Vector, columns: Vector) -> Vector:
    """`smmla`: two rows times two columns of eight int8 each. The sums are in row-major order."""
    return sums.call("aarch64.neon.smmla.v4i32.v16i8", sums, rows.bitcast(_I8), columns.bitcast(_I8))


def _dot_of_bfloat16(sums: Vector, intrinsic: str, *words: Vector) -> Vector:
    function, pairs = sums.function, f"<{2 * sums.lanes} x bfloat>"
    operands = [(pairs, function.emit(f"bitcast {vector.typed} to {pairs}").text) for vector in words]
    call = function.intrinsic(intrinsic, sums.llvm_type, (sums.llvm_type, sums.register.text), *operands)
    return sums.renamed(function.emit(call))


def _has_vnni(target: Target) -> bool:
    return bool(target.features & {"avx512vnni", "avxvnni"})
