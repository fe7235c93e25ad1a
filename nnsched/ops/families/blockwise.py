"""Operations on a matrix of weights whose rows are quantised in blocks.

Each row holds `depth` codes of `bits` bits, from the low end of each byte, and may end in spare bytes. Codes
are signed if the bytes are. A code stands for `(code - zero) * scale`, where each `block_size` codes of a row
share a scale and a zero point. Without zero points, zero is the middle of the codes' range.
"""

from dataclasses import dataclass

import numpy as np

from nnsched.core.errors import require
from nnsched.graph.graph import FromTensor
from nnsched.graph.types import Array, Extents, Kind
from nnsched.ops.movement import check_indices
from nnsched.ops.numeric import F16, F32, I32, I64
from nnsched.ops.signature import Attr, Call, Param, Signature, Trait, Types

LEAST_PEAK = 1e-30
"""A block of the input with no greater magnitude is rounded to zero."""
_PIECE = 1 << 20
"""Weights that the definition of a product widens at a time."""


@dataclass(frozen=True, slots=True)
class Blocks:
    rows: int
    depth: int
    bits: int
    size: int

    @property
    def count(self) -> int:
        return -(-self.depth // self.size)


def blocks_of(call: Call) -> Blocks:
    """Both operations have the weights, scales and zero points in the same places."""
    (rows, row_bytes), depth, bits, size = call.shape(1), call["depth"], call["bits"], call["block_size"]
    require(bits in (2, 4, 8), f"bits must be 2, 4 or 8, not {bits}")
    require(size > 0, f"block_size must be positive, not {size}")
    require(rows > 0 and depth > 0, "the weights must not be empty")
    require(
        depth * bits <= 8 * row_bytes, f"rows of {row_bytes} bytes cannot hold {depth} codes of {bits} bits"
    )
    blocks = Blocks(rows, depth, bits, min(size, depth))
    for name, type_ in zip(("scales", "zero_points"), call.inputs[2:4], strict=True):
        fits = type_ is None or type_.shape == (rows, blocks.count)
        require(fits, f"{name} must have shape [{rows}, {blocks.count}], but is {type_}")
    return blocks


def _check(call: Call) -> None:
    """Weights are usually constants, so a fault in them need not wait for the input's shape."""
    are_known = all(type_ is None or type_.is_static for type_ in call.inputs[1:])
    if are_known and not any(isinstance(value, FromTensor) for value in call.attrs.values()):
        blocks_of(call)


def unpacked(data: Array, bits: int) -> Array:
    """A byte for each code along the last axis."""
    fields = [data << (8 - bits - shift) >> (8 - bits) for shift in range(0, 8, bits)]
    return np.stack(fields, -1).reshape(*data.shape[:-1], data.shape[-1] * len(fields))


def packed(codes: Array, bits: int) -> Array:
    """The inverse of `unpacked`. It fills the last byte of each row with zeros."""
    each = 8 // bits
    data = np.zeros((*codes.shape[:-1], -(-codes.shape[-1] // each)), codes.dtype)
    for at in range(each):
        field = codes[..., at::each]
        data[..., : field.shape[-1]] |= (field if each == 1 else field & (1 << bits) - 1) << at * bits
    return data


def middle_code(dtype: np.dtype[np.generic], bits: int) -> int:
    return 0 if dtype.kind == "i" else 1 << bits - 1


def _real_rows(blocks: Blocks, rows: Array | slice, data: Array, scales: Array, zeros: Array | None) -> Array:
    def spread(values: Array) -> Array:
        return np.repeat(values[rows].astype(np.float32), blocks.size, -1)[..., : blocks.depth]

    codes = unpacked(data[rows], blocks.bits)[..., : blocks.depth].astype(np.float32)
    codes -= middle_code(data.dtype, blocks.bits) if zeros is None else spread(zeros)
    codes *= spread(scales)
    return codes


def _rounded(x: Array, blocks: Blocks) -> Array:
    """Each block goes to the nearest of 255 even levels, from minus its greatest magnitude to plus that."""
    peaks = np.maximum.reduceat(np.abs(x), np.arange(0, blocks.depth, blocks.size), -1)
    peaks = np.repeat(peaks, blocks.size, -1)[:, : blocks.depth]
    return np.asarray(np.rint(x * np.where(peaks > LEAST_PEAK, 127 / peaks, 0)) * (peaks / 127))


def _product_shapes(call: Call) -> list[Extents]:
    blocks, shape, bias = blocks_of(call), call.shape(), call.inputs[4]
    require(shape[-1:] == (blocks.depth,), f"an input of {list(shape)} does not have rows of {blocks.depth}")
    fits = bias is None or bias.shape == (blocks.rows,)
    require(fits, f"the bias must have shape [{blocks.rows}], but is {bias}")
    return [(*shape[:-1], blocks.rows)]


def _product(
    call: Call, x: Array, data: Array, scales: Array, zeros: Array | None, bias: Array | None
) -> Array:
    blocks = blocks_of(call)
    x = x.reshape(-1, blocks.depth).astype(np.float32)
    x = _rounded(x, blocks) if call["round_input"] else x
    sums, step = np.empty((len(x), blocks.rows), np.float32), -(-_PIECE // blocks.depth)
    for start in range(0, blocks.rows, step):
        rows = slice(start, start + step)
        sums[:, rows] = x @ _real_rows(blocks, rows, data, scales, zeros).T
    return (sums if bias is None else sums + bias).reshape(call.output.extents)


def _gather_shapes(call: Call) -> list[Extents]:
    blocks = blocks_of(call)
    return [(*(call.shape() if call.inputs[0] else [blocks.rows]), blocks.depth)]


def _gather(call: Call, indices: Array | None, data: Array, scales: Array, zeros: Array | None) -> Array:
    if indices is not None:
        check_indices(indices, len(data))
    return _real_rows(blocks_of(call), slice(None) if indices is None else indices, data, scales, zeros)


_ATTRS = {"depth": Attr(Param.INT), "bits": Attr(Param.INT, 4), "block_size": Attr(Param.INT, 32)}
_RANKS = {"weights": 2, "scales": 2, "zero_points": 2}
_CODINGS = [
    (codes, scales, zeros)
    for codes in (Kind.UINT8, Kind.INT8)
    for scales in (F32, F16)
    for zeros in (codes, scales)
]

SIGNATURES = (
    Signature(
        name="BLOCKWISE_FULLY_CONNECTED",
        traits=Trait.LAYER,
        inputs="input weights scales zero_points? bias?",
        ranks={**_RANKS, "bias": 1},
        attrs={**_ATTRS, "round_input": Attr(Param.BOOL, False)},
        types=[Types((real, *coding, real), (real,), None) for real in (F32, F16) for coding in _CODINGS],
        check=_check,
        shapes=_product_shapes,
        reference=_product,
        work=lambda call: call.output.size * int(call["depth"]),
    ),
    Signature(
        name="BLOCKWISE_GATHER",
        inputs="indices? weights scales zero_points?",
        ranks=_RANKS,
        attrs=_ATTRS,
        types=[
            Types((index, *coding), (real,), None)
            for index in (I32, I64)
            for real in (F32, F16)
            for coding in _CODINGS
        ],
        check=_check,
        shapes=_gather_shapes,
        reference=_gather,
        work=lambda call: call.output.size,
    ),
)
