"""The ways to add products to a vector of sums. Each takes four bytes of the source at a time."""

from typing import NamedTuple

from nnsched.kernels.cpu.native.numbers import as_float
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import load, load_scalar, size_of
from nnsched.kernels.simd.value import I8, I16, Value, call, constant, multiply_add, shaped, splat


class Dot(NamedTuple):
    source: str
    weights: str
    is_dynamic: bool = False
    """Whether each row of the source has a step and a zero point of its own."""
    is_shifted: bool = False
    """Whether the weights are all too small by one amount, which an offset for each row makes up for."""
    adds_in_halves: bool = False
    """Whether pairs of products are first summed in 16 bits, which holds them if no weight passes 64."""

    @property
    def depth(self) -> int:
        """Products that go into each lane in one step."""
        return 4 // size_of(self.source)

    @property
    def sums(self) -> str:
        return "float32" if self.source == "float32" else "int32"

    @property
    def is_scaled(self) -> bool:
        """Whether the sums still need each channel's scale."""
        return self.sums != "float32"

    @property
    def other_vectors(self) -> int:
        """Beside the weights of one vector of sums: its first value, then any scale, then any late bias."""
        return 1 + self.is_scaled + self.is_dynamic

    @property
    def step_bytes(self) -> int:
        """The weights of one step for one vector of sums."""
        return target.current().lanes * self.depth * size_of(self.weights)


FLOATS = Dot("float32", "float32")
PAIRS = Dot("int16", "int16")
QUADS = Dot("uint8", "int8")


def load_source(dot: Dot, address: Value) -> Value:
    return splat(load_scalar(address, dot.sums))


def load_weights(dot: Dot, address: Value) -> Value:
    return (
        as_float(load(address, dot.weights), dot.weights) if dot.sums == "float32" else load(address, "int32")
    )


def accumulate(dot: Dot, sums: Value, source: Value, weights: Value) -> Value:
    if dot.sums == "float32":
        return multiply_add(source, weights, sums)
    if dot.adds_in_halves:
        ones = splat(constant(1, I16), 2 * target.current().lanes)
        return _add_pairs(sums, pair_sums(source, weights), ones)
    return (_add_pairs if dot.depth == 2 else _add_quads)(sums, source, weights)


def pair_sums(unsigned: Value, signed: Value) -> Value:
    """Of the products of neighbouring bytes, in 16 bits. They saturate."""
    lanes = target.current().lanes
    name = {16: "avx512.pmaddubs.w.512", 8: "avx2.pmadd.ub.sw", 4: "ssse3.pmadd.ub.sw.128"}[lanes]
    operands = unsigned.bits_as(I8, 4 * lanes), signed.bits_as(I8, 4 * lanes)
    return call(f"llvm.x86.{name}", shaped(I16, 2 * lanes), *operands)


def _add_pairs(sums: Value, source: Value, weights: Value) -> Value:
    lanes = target.current().lanes
    halves = source.bits_as(I16, 2 * lanes), weights.bits_as(I16, 2 * lanes)
    if target.current().has_vnni:
        return call(f"llvm.x86.avx512.vpdpwssd.{32 * lanes}", sums.ir.type, sums, *halves)
    name = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}[lanes]
    return sums + call(f"llvm.x86.{name}", sums.ir.type, *halves)


def _add_quads(sums: Value, source: Value, weights: Value) -> Value:
    lanes = target.current().lanes
    if target.current().has_vnni:
        quads = source.bits_as(I8, 4 * lanes), weights.bits_as(I8, 4 * lanes)
        return call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", sums.ir.type, sums, *quads)
    for shift in (0, 8, 16, 24):
        sums += ((source >> shift) & 255) * ((weights << (24 - shift)) >> 24)
    return sums
