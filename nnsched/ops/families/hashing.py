"""Locality-sensitive hashing: inputs that share most of their rows get mostly the same bits."""

from enum import IntEnum

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L1, L3
from nnsched.graph.types import Array, Extents, Kind
from nnsched.ops.farmhash import fingerprint64
from nnsched.ops.numeric import F16, F32, I32, QU8
from nnsched.ops.operands import Operands
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Types


class Projection(IntEnum):
    """How the bits are given: one to an element, or packed into one number for each hash function."""

    SPARSE_DEPRECATED = 1
    DENSE = 2
    SPARSE = 3  # Each function's numbers get a range of their own.


_INPUTS = "seeds input weights?"
_INPUT_LEVELS = {F32: L1, I32: L1, QU8: L1, F16: L3}
_BYTES_AT_ONCE = 2**22


def _shapes(call: Call) -> list[Extents]:
    (functions, bits), projection = call.shape(0), call["projection"]
    require(projection in set(Projection), f"there is no projection type {projection}")
    require(call.input(0).size > 0, "there must be seeds")
    require(call.shape(1) and call.input(1).size, f"the input must have rows, but is {call.input(1)}")
    Operands(call, _INPUTS).optional("weights", call.shape(1)[0])
    if projection == Projection.DENSE:
        return [(functions * bits,)]
    needed = bits + ((functions - 1).bit_length() if projection == Projection.SPARSE else 0)
    require(needed <= 32, f"a sparse projection has 32 bits, but these seeds need {needed}")
    return [(functions,)]


def _signs(seeds: Array, rows: Array, weights: Array) -> Array:
    """For each seed, whether the weighted sum of the hashes of it and each row is positive."""
    keys = np.empty((len(seeds), len(rows), 4 + rows.shape[1]), np.uint8)
    keys[..., :4], keys[..., 4:] = seeds.astype("<f4").view(np.uint8).reshape(-1, 1, 4), rows
    hashes = fingerprint64(keys.reshape(-1, keys.shape[2])).view(np.int64).reshape(keys.shape[:2])
    return np.asarray(hashes @ weights.astype(np.float64) > 0)


def _project(call: Call, seeds: Array, data: Array, weights: Array | None) -> Array:
    rows = np.ascontiguousarray(data).reshape(len(data), -1).view(np.uint8)
    weights = np.ones(len(rows)) if weights is None else weights
    groups = np.array_split(seeds.reshape(-1), min(seeds.size, seeds.size * rows.size // _BYTES_AT_ONCE + 1))
    signs = np.concatenate([_signs(group, rows, weights) for group in groups])
    if call["projection"] == Projection.DENSE:
        return signs
    functions, bits = seeds.shape
    packed = signs.reshape(functions, bits) @ (1 << np.arange(bits)[::-1])
    offsets = np.arange(functions) << bits if call["projection"] == Projection.SPARSE else 0
    return np.asarray(packed + offsets).astype(np.int32)


SIGNATURES = (
    Signature(
        name="LSH_PROJECTION",
        inputs=_INPUTS,
        ranks={"seeds": 2},
        attrs={"projection": Attr(Param.INT)},
        types=[
            Types(
                (seeds, data, seeds),
                (I32,),
                max(level, _INPUT_LEVELS[data]) if data in _INPUT_LEVELS else None,
            )
            for seeds, level in ((F32, L1), (F16, L3))
            for data in Kind
        ],
        forms=[Form("seeds input weights projection", L1)],
        level=lambda call: L3 if call["projection"] == Projection.SPARSE else L1,
        nnapi_max_rank=None,
        shapes=_shapes,
        reference=_project,
        work=lambda call: call.input(0).size * call.input(1).size,
    ),
)
