"""Products of matrices: dense layers, and batches of matrices. Also determinants."""

from dataclasses import dataclass

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L1, L6, FeatureLevel
from nnsched.graph.types import Array, Extents, are_compatible
from nnsched.ops.numeric import (
    ACTIVATION,
    F16,
    F32,
    I32,
    I64,
    QC8,
    QI8,
    QS8,
    QS16,
    QU8,
    QUANTIZED,
    broadcast,
    real,
    store,
    uniform_types,
)
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Trait, Types
from nnsched.ops.weighted import check_bias, check_weights, factors, finish, weighted_level, weighted_types

_FLAG = Attr(Param.BOOL, False)


@dataclass(frozen=True, slots=True)
class Product:
    """[rows, depth] times [depth, columns], for each index into `batch`."""

    batch: Extents
    rows: int
    depth: int
    columns: int


def dense_geometry(call: Call) -> Product:
    """The input is read as rows of the weights' depth. The weights are [columns, depth]."""
    shape, size, (units, depth) = call.shape(), call.input().size, call.shape(1)
    require(units > 0 and depth > 0, "the weights must not be empty")
    fits = shape[-1:] == (depth,) if call["keep_dims"] else size % depth == 0
    require(fits, f"an input of {list(shape)} does not divide into rows of {depth}")
    check_bias(call, units)
    return Product((), size // depth, depth, units)


def _dense_shapes(call: Call) -> list[Extents]:
    product = dense_geometry(call)
    leading = call.shape()[:-1] if call["keep_dims"] else (product.rows,)
    return [(*leading, product.columns)]


def _dense(call: Call, data: Array, weights: Array, bias: Array | None) -> Array:
    data, weights = factors(call, data.reshape(-1, weights.shape[1]), weights)
    return finish(call, data @ weights.T, bias).reshape(call.output.extents)


def matmul_geometry(call: Call) -> Product:
    """The dimensions after `adj_x` and `adj_y` have transposed the operands. Their batches broadcast."""
    x, y = call.shape(0), call.shape(1)
    require(min(len(x), len(y)) >= 2, f"both inputs need rank 2 or more, but are {list(x)} and {list(y)}")
    rows, depth = (x[-1], x[-2]) if call["adj_x"] else x[-2:]
    y_depth, columns = (y[-1], y[-2]) if call["adj_y"] else y[-2:]
    require(depth == y_depth, f"rows of {depth} cannot be multiplied by columns of {y_depth}")
    return Product(broadcast(x[:-2], y[:-2]), rows, depth, columns)


def _matmul_shapes(call: Call) -> list[Extents]:
    product = matmul_geometry(call)
    return [(*product.batch, product.rows, product.columns)]


def _matmul_level(call: Call) -> FeatureLevel | None:
    """NNAPI does not broadcast the batches."""
    x, y = call.input(0).shape, call.input(1).shape
    return L1 if are_compatible(x and x[:-2], y and y[:-2]) else None


def _matmul(call: Call, x: Array, y: Array) -> Array:
    x, y = real(x, call.input(0)), real(y, call.input(1))
    return store((x.mT if call["adj_x"] else x) @ (y.mT if call["adj_y"] else y), call.output)


def _determinant_shapes(call: Call) -> list[Extents]:
    shape = call.shape()
    require(len(shape) >= 2 and shape[-2] == shape[-1], f"it needs square matrices, not {list(shape)}")
    return [shape[:-2]]


SIGNATURES = (
    Signature(
        name="FULLY_CONNECTED",
        traits=Trait.LAYER,
        inputs="input weights bias?",
        ranks={"weights": 2, "bias": 1},
        attrs={**ACTIVATION, "keep_dims": _FLAG},
        types=[
            *weighted_types(per_channel=False),
            *(Types((kind, kind, I32), (QS16,), None) for kind in (QU8, QI8)),
        ],
        forms=[Form("input weights bias activation", L1)],
        check=lambda call: check_weights(call, channel_axis=0),
        level=lambda call: None if call.input().rank in (0, 1) else weighted_level(call),
        shapes=_dense_shapes,
        reference=_dense,
        work=lambda call: call.output.size * dense_geometry(call).depth,
    ),
    Signature(
        name="BATCH_MATMUL",
        traits=Trait.LAYER,
        inputs="x y",
        attrs={"adj_x": _FLAG, "adj_y": _FLAG},
        types=[
            *uniform_types({F32: L6, F16: L6, QI8: L6, I32: L6}, I64, *QUANTIZED),
            *(Types((kind, y), (kind,), None) for kind in (F32, QS16) for y in (QI8, QS8, QC8)),
            Types((QI8, QC8), (QI8,), None),
        ],
        forms=[Form("x y adj_x adj_y", L6)],
        level=_matmul_level,
        shapes=_matmul_shapes,
        reference=_matmul,
        work=lambda call: call.output.size * matmul_geometry(call).depth,
    ),
    Signature(
        name="DETERMINANT",
        inputs="input",
        types=uniform_types({}, F32, F16),
        shapes=_determinant_shapes,
        reference=lambda call, matrices: store(np.linalg.det(matrices.astype(np.float64)), call.output),
        work=lambda call: call.input().size * call.shape()[-1],
    ),
)
