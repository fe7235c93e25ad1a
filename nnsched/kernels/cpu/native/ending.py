"""The last steps of a convolution's tile: activation, residual, requantisation and the store.

Quantised values are floats here, counted in the output's steps from its zero point.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nnsched.kernels.cpu.native.formulas import FORMULAS
from nnsched.kernels.cpu.native.numbers import as_float
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import ELEMENTS, load, load_scalar, size_of, store
from nnsched.kernels.simd.functions import ROUNDER, rounded
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.value import I32, I64, Value, clamp, multiply_add

PIXEL_BYTES = 12
"""A table of pixels gives three int32 offsets for each: in the source, the target and the residual."""
SOURCE, TARGET, RESIDUAL = 0, 4, 8


class Ending(NamedTuple):
    """The part that is compiled in. A second step is either a formula or a residual."""

    dtype: str
    quantized: bool = False
    formula: str | None = None
    residual: str | None = None


class Scaling(NamedTuple):
    """clamp(x, low, high), then clamp(gain * step(x * scale) + offset, last_low, last_high)."""

    low: float
    high: float
    scale: float = 1.0
    gain: float = 1.0
    offset: float = 0.0
    last_low: float = 0.0
    last_high: float = 0.0
    alpha: float = 0.0
    residual_scale: float = 1.0


class Output(NamedTuple):
    target: Address
    block: int
    """Bytes from one vector of a pixel's channels to the next."""
    channels: int
    zero: float
    residual: Address
    residual_channels: int
    """The residual counts as zero beyond these."""
    scaling: Scaling


def pixel_offset(pixels: Value, row: int, which: int) -> Value:
    return load_scalar(pixels + (row * PIXEL_BYTES + which), "int32").to(I64)


def finish(ending: Ending, out: Any, tile: Sequence[Sequence[Value]], pixels: Value, vector: Value) -> None:
    """Stores a tile whose first column is vector number `vector` of each pixel's channels.

    A table is padded with its last pixel, so rows go backwards and the real one is written last.
    """
    lanes = target.current().lanes
    for row in reversed(range(len(tile))):
        to = out.target + vector * out.block + pixel_offset(pixels, row, TARGET)
        for column, value in enumerate(tile[row]):
            channel = (vector + column) * lanes
            value = clamp(value, out.scaling.low, out.scaling.high)
            if ending.formula or ending.residual:
                value = _second_step(ending, out, value, pixel_offset(pixels, row, RESIDUAL), channel)
            store(to + column * out.block, _stored(ending, value, out.zero), out.channels - channel)


def _second_step(ending: Ending, out: Any, value: Value, offset: Value, channel: Value) -> Value:
    scaling = out.scaling
    if ending.quantized:
        value = rounded(value) * scaling.scale  # As if the tensor in between had been stored.
    if ending.residual:
        address = out.residual + offset + channel * size_of(ending.residual)
        other = as_float(load(address, ending.residual, out.residual_channels - channel), ending.residual)
        value = multiply_add(other, scaling.residual_scale, value) if ending.quantized else value + other
    elif ending.formula:
        value = FORMULAS[ending.formula](value, scaling.alpha)
    if ending.quantized:
        value = multiply_add(value, scaling.gain, scaling.offset)
    return clamp(value, scaling.last_low, scaling.last_high)


def _stored(ending: Ending, value: Value, zero: Value) -> Value:
    if ending.dtype.startswith("float"):
        return rounded(value) if ending.quantized else value.to(ELEMENTS[ending.dtype])
    return (value + (zero + ROUNDER)).bits_as(I32).to(ELEMENTS[ending.dtype])
