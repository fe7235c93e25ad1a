"""The discrete Fourier transform. A last axis holds the real parts, or the real and the imaginary."""

import numpy as np

from nnsched.core.errors import require
from nnsched.graph.types import Array, Extents
from nnsched.ops.movement import axis_of, replaced
from nnsched.ops.numeric import F16, F32, uniform_types, without_float16
from nnsched.ops.signature import Attr, Call, Param, Signature, largest_operand


def _shapes(call: Call) -> list[Extents]:
    shape, axis, length = call.shape(), axis_of(call), call["length"]
    require(axis < len(shape) - 1, "the last axis holds the parts of each number, and cannot be transformed")
    parts = (1, 2) if not call["onesided"] else (2,) if call["inverse"] else (1,)
    wanted = " or ".join(map(str, parts))
    require(shape[-1] in parts, f"the last axis must have an extent of {wanted}, not {shape[-1]}")
    require(length > 0 and shape[axis] > 0, "the length must be positive")
    if call["onesided"] and call["inverse"]:
        return [(*replaced(shape, axis, length)[:-1], 1)]
    return [(*replaced(shape, axis, length // 2 + 1 if call["onesided"] else length)[:-1], 2)]


def _transform(call: Call, parts: Array) -> Array:
    """The input is cut to the length, or padded."""
    parts = np.ascontiguousarray(without_float16(parts))
    numbers = (parts.view(np.promote_types(parts.dtype, np.complex64)) if parts.shape[-1] == 2 else parts)[
        ..., 0
    ]
    forward, inverse = (np.fft.rfft, np.fft.irfft) if call["onesided"] else (np.fft.fft, np.fft.ifft)
    result = (inverse if call["inverse"] else forward)(numbers, call["length"], axis_of(call))
    return np.ascontiguousarray(result)[..., None].view(parts.dtype)


SIGNATURES = (
    Signature(
        name="DFT",
        size_attrs=("length",),
        inputs="input",
        attrs={
            **dict.fromkeys(("axis", "length"), Attr(Param.INT)),
            **dict.fromkeys(("inverse", "onesided"), Attr(Param.BOOL, False)),
        },
        types=uniform_types({}, F32, F16),
        shapes=_shapes,
        reference=_transform,
        work=lambda call: largest_operand(call) * int(call["length"]).bit_length(),
    ),
)
