"""The last steps of a convolution's tile: activation, residual, requantisation and the store.

Quantised values are floats here, counted in the output's steps from its zero point.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nnsched.kernels.cpu.native.numbers import as_float
from nnsched.kernels.lowering.formulas import FORMULAS
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import ELEMENTS, load, load_scalar, size_of, store
from nnsched.kernels.simd.functions import ROUNDER
from nnsched.kernels.simd.records import NULL, Address
from nnsched.kernels.simd.value import F32, I32, I64, Value, clamp, multiply_add

PIXEL_BYTES = 12
"""A table of pixels gives three int32 offsets for each: in the source, the target and the residual."""
SOURCE, TARGET, RESIDUAL = 0, 4, 8


class Epilogue(NamedTuple):
    """The part that is compiled in. A quantised layer has at most a formula or a residual, and no slopes."""

    dtype: str
    quantized: bool = False
    formula: str | None = None
    residual: str | None = None
    clamps: bool = True
    clamps_last: bool = True
    is_gated: bool = False
    """Whether the residual multiplies. It never does in a quantised layer."""
    has_slopes: bool = False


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
    slopes: Address = NULL
    """A float32 for each channel, and some beyond."""


def pixel_offset(pixels: Value, row: int, which: int) -> Value:
    return load_scalar(pixels + (row * PIXEL_BYTES + which), "int32").to(I64)


def finish(
    epilogue: Epilogue,
    out: Any,
    tile: Sequence[Sequence[Value]],
    pixels: Value,
    vector: Value,
    scales: Sequence[Value] = (),
) -> None:
    """Stores a tile whose first column is vector number `vector` of each pixel's channels.

    Only its last column may reach past them. A table is padded with its last pixel, so rows go
    backwards and the real one is written last.
    """
    lanes = target.current().lanes
    for row in reversed(range(len(tile))):
        to = out.target + vector * out.block + pixel_offset(pixels, row, TARGET)
        for column, value in enumerate(tile[row]):
            channel, is_last = (vector + column) * lanes, column == len(tile[row]) - 1
            residual = None
            if epilogue.residual:
                offset = pixel_offset(pixels, row, RESIDUAL) + channel * size_of(epilogue.residual)
                count = out.residual_channels - channel if is_last or not epilogue.quantized else None
                residual = as_float(load(out.residual + offset, epilogue.residual, count), epilogue.residual)
            scale = scales[column] if scales else None
            if epilogue.quantized:
                value = _quantized(epilogue, out, value, scale, residual)
            elif epilogue.dtype != "int32":  # Those are plain sums, which a later kernel finishes.
                value = _real(epilogue, out, value, scale, residual)
                if epilogue.has_slopes:
                    value = FORMULAS["PRELU"](value, load(out.slopes + 4 * channel), 0)
                value = value.to(ELEMENTS[epilogue.dtype])
            store(to + column * out.block, value, out.channels - channel if is_last else None)


def _real(epilogue: Epilogue, out: Any, value: Value, scale: Value | None, residual: Value | None) -> Value:
    scaling = out.scaling
    if scale is not None:
        value = value.to(F32) * scale
    if epilogue.clamps:
        value = clamp(value, scaling.low, scaling.high)
    if epilogue.formula:
        value = FORMULAS[epilogue.formula](value, scaling.alpha)
    if residual is not None:
        value = value * residual if epilogue.is_gated else value + residual
    if epilogue.clamps_last and (epilogue.formula or epilogue.residual):
        value = clamp(value, scaling.last_low, scaling.last_high)
    return value


def _quantized(
    epilogue: Epilogue, out: Any, value: Value, scale: Value | None, residual: Value | None
) -> Value:
    scaling, bounds = out.scaling, (out.scaling.low, out.scaling.high)
    if epilogue.formula or epilogue.residual:  # As if the tensor in between had been stored.
        value = (_shifted(value, scale, ROUNDER, *bounds) - ROUNDER) * scaling.scale
        if residual is not None:
            value = multiply_add(residual, scaling.residual_scale, value)
        elif epilogue.formula:
            value = FORMULAS[epilogue.formula](value, scaling.alpha)
        value, scale = multiply_add(value, scaling.gain, scaling.offset), None
        bounds = scaling.last_low, scaling.last_high
    if epilogue.dtype.startswith("float"):
        return _shifted(value, scale, ROUNDER, *bounds) - ROUNDER
    # An odd zero point in the shift would send ties to the odd steps.
    stored: Value = _shifted(value, scale, ROUNDER, *bounds).bits_as(I32) + out.zero.to(I32)
    return stored.to(ELEMENTS[epilogue.dtype])


def _shifted(value: Value, scale: Value | None, shift: Any, low: Value, high: Value) -> Value:
    """Scaled, clamped, and rounded by the shift."""
    value = value + shift if scale is None else multiply_add(value.to(F32), scale, shift)
    return clamp(value, low + shift, high + shift)
