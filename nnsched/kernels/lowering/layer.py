"""A layer: weights that slide over an image, with whatever was fused after them."""

import math
import operator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nnsched.graph.graph import Operation
from nnsched.graph.quantization import scales
from nnsched.graph.sizes import all_same, hint_of, is_fixed, same
from nnsched.graph.types import Array, TensorType
from nnsched.kernels.lowering.coding import UNBOUNDED
from nnsched.kernels.lowering.sites import Site, is_real
from nnsched.ops.families.blockwise import Blocks, blocks_of
from nnsched.ops.families.convolution import Convolution, filter_by_output, geometry
from nnsched.ops.families.dense import dense_geometry, matmul_geometry
from nnsched.ops.numeric import activation_range
from nnsched.ops.registry import kinds_with
from nnsched.ops.signature import Trait
from nnsched.ops.windows import Sweep

CONVOLUTIONS = kinds_with(Trait.CONVOLUTION)
KINDS = (*CONVOLUTIONS, "FULLY_CONNECTED", "BATCH_MATMUL")
BLOCKWISE = "BLOCKWISE_FULLY_CONNECTED"
"""It is a layer too, for a back end that has kernels for it."""


@dataclass(frozen=True, eq=False)
class BlockwiseWeights:
    blocks: Blocks
    data: Array
    scales: Array
    zeros: Array | None
    rounds_input: bool


def blockwise_weights(site: Site) -> BlockwiseWeights:
    data, scales, zeros = map(site.constant, (1, 2, 3))
    assert data is not None
    assert scales is not None
    return BlockwiseWeights(
        blocks_of(site.call), data, scales, zeros, site.call.attrs.get("round_input", False)
    )


@dataclass(frozen=True, eq=False)
class Weights:
    filter: Array
    """[output channel, row, column, input channel within the group]"""
    type: TensorType
    biases: tuple[Array, ...]
    origins: tuple[Array, ...]
    """The model's own arrays, by which the packed form is found again."""
    blockwise: BlockwiseWeights | None = None
    """If it is set, the filter only holds the bytes of the codes."""

    def centred(self) -> Array:
        """Without the zero point."""
        return (
            self.filter.astype(np.int16) - np.int16(zero) if (zero := self.type.zero_point) else self.filter
        )

    def bias(self) -> Array:
        return sum(self.biases, np.zeros(len(self.filter)))


@dataclass(frozen=True, eq=False)
class Layer:
    shape: Convolution
    weights: Weights
    source: int
    source_type: TensorType
    sum_type: TensorType
    """That of the convolution's own output."""
    bounds: tuple[float, float]
    target: int
    target_type: TensorType
    rounding: Literal["rows", "whole"] | None = None
    """Whether its source is first rounded to 8 bits, and what the levels then span."""
    # A formula, and then a residual to add or to multiply by. Only a rich epilogue has both, or slopes.
    formula: str | None = None
    alpha: float = 0.0
    residual: int | None = None
    residual_type: TensorType | None = None
    is_gated: bool = False
    """Whether the residual is a factor, as the activated half of a gated feed-forward is for the other."""
    last_bounds: tuple[float, float] = UNBOUNDED
    slopes: Array | None = None
    """Those of a PRELU, which comes last. There is one for each channel, or one for them all."""
    operations: tuple[Operation, ...] = ()
    """The layer's own operation, and then those that were fused into it."""

    @property
    def inputs(self) -> int:
        return self.shape.groups * self.shape.group_inputs

    @property
    def outputs(self) -> int:
        return self.shape.groups * self.shape.group_outputs

    @property
    def is_quantized(self) -> bool:
        return self.sum_type.kind.is_quantized

    @property
    def sums_bytes(self) -> bool:
        """Whether it multiplies bytes by bytes, and its sums fit in int32."""
        if not (self.is_quantized or self.rounding) or self.weights.type.dtype.itemsize > 1:
            return False
        largest_sum = 255 * 255 * self.weights.filter[0].size
        if not self.is_quantized:
            return bool(largest_sum < 2**31)
        return (
            self.source_type.dtype.itemsize == 1 and largest_sum + np.abs(self.weights.bias()).max() < 2**31
        )

    @property
    def has_second_step(self) -> bool:
        return self.formula is not None or self.residual is not None or self.slopes is not None

    @property
    def residual_channels(self) -> int:
        return self.residual_type.size // math.prod(self.shape.output_shape[:3]) if self.residual_type else 0

    @property
    def is_pointwise(self) -> bool:
        return _is_line(self.shape.down) and _is_line(self.shape.across)

    def flattened(self) -> "Layer":
        """A pointwise layer with all its pixels in one column, where they can be cut anywhere."""
        pixels = math.prod(self.shape.output_shape[:3])
        return replace(self, shape=replace(self.shape, batch=1, down=_line(pixels), across=_line(1)))

    def turned(self) -> "Layer":
        """With rows for columns, if it has one row of pixels. They lie in memory in the same way."""
        shape = self.shape
        if not (_is_line(shape.down) and same(shape.down.source, 1)):
            return self
        weights = replace(self.weights, filter=self.weights.filter.swapaxes(1, 2))
        return replace(self, shape=replace(shape, down=shape.across, across=shape.down), weights=weights)

    @property
    def has_fixed_shape(self) -> bool:
        return is_fixed(self.shape.batch, *_fields(self.shape.down), *_fields(self.shape.across))

    def example(self) -> "Layer":
        """With the hint in place of each open size."""
        if self.has_fixed_shape:
            return self
        down, across = (Sweep(*map(hint_of, _fields(each))) for each in (self.shape.down, self.shape.across))
        source, result = (
            each.with_shape(tuple(map(hint_of, each.extents)))
            for each in (self.source_type, self.target_type)
        )
        shape = replace(self.shape, batch=hint_of(self.shape.batch), down=down, across=across)
        return replace(self, shape=shape, source_type=source, target_type=result)

    def multipliers(self) -> Array:
        """For each channel, from a sum of products of stored values to the sum type's steps."""
        weights = self.weights.type
        scale = scales(weights, 1 + (weights.channels.axis if weights.channels else 0)).reshape(-1)
        if self.is_quantized:
            scale = scale * self.source_type.scale / self.sum_type.scale
        return np.broadcast_to(scale if weights.kind.is_quantized else 1.0, self.outputs)

    def scaled_weights(self) -> tuple[Array, Array]:
        """A float32 filter and bias, whose sums need no multiplier."""
        filter_, multipliers = self.weights.centred().astype(np.float32, copy=False), self.multipliers()
        if self.weights.type.kind.is_quantized:
            filter_ = filter_ * multipliers.astype(np.float32)[:, None, None, None]
        return filter_, (self.weights.bias() * (multipliers if self.is_quantized else 1)).astype(np.float32)

    @property
    def packing_key(self) -> tuple[object, ...]:
        """With the origins, this decides the packed weights."""
        filter_, types = self.weights.filter, (self.weights.type, self.source_type, self.sum_type)
        return filter_.shape, filter_.strides, self.shape.groups, *(type_.with_shape(None) for type_ in types)


def _line(extent: int) -> Sweep:
    return Sweep(extent, extent, taps=1, stride=1, dilation=1, before=0)


def _is_line(sweep: Sweep) -> bool:
    return all_same(_fields(sweep), _fields(_line(sweep.source)))


_fields = operator.attrgetter(*Sweep.__slots__)


def reach(sweep: Sweep, outputs: int) -> int:
    """How many inputs, padding included, so many outputs in a row depend on."""
    return (outputs - 1) * sweep.stride + (sweep.taps - 1) * sweep.dilation + 1


def is_layer(site: Site) -> bool:
    call, kind = site.call, site.operation.kind
    if (
        kind not in (*KINDS, BLOCKWISE)
        or not site.are_constant(range(1, len(call.inputs)))
        or not (is_real(call.input()) and is_real(call.output))
    ):
        return False
    if kind == "BATCH_MATMUL":
        weights, columns_axis = call.input(1), len(call.shape(1)) - 1 - call["adj_y"]
        by_column = weights.channels is None or weights.channels.axis == columns_axis
        return by_column and not call["adj_x"] and math.prod(weights.extents[:-2]) == 1
    return kind not in CONVOLUTIONS or all(map(_pads_modestly, (geometry(call).down, geometry(call).across)))


def _pads_modestly(sweep: Sweep) -> bool:
    """Padding takes real memory here."""
    needs = reach(sweep, sweep.target), sweep.before + sweep.source, sweep.stride
    return all(need <= 4 * sweep.source + 128 for need in needs)


def _dense_shape(site: Site, depth: int, columns: int) -> Convolution:
    return Convolution(1, _line(site.call.output.size // columns), _line(1), 1, depth, columns)


def layer_of(site: Site) -> Layer:
    call, stored = site.call, site.constant(1)
    assert stored is not None
    blockwise = blockwise_weights(site) if site.operation.kind == BLOCKWISE else None
    if site.operation.kind in CONVOLUTIONS:
        shape, filter_ = geometry(call), filter_by_output(call, stored)
    elif blockwise:
        shape, filter_ = _dense_shape(site, blockwise.blocks.depth, len(stored)), stored[:, None, None]
    else:
        dense = site.operation.kind == "FULLY_CONNECTED"
        product = (dense_geometry if dense else matmul_geometry)(call)
        shape = _dense_shape(site, product.depth, product.columns)
        filter_ = (stored if dense or call["adj_y"] else stored.mT).reshape(
            product.columns, 1, 1, product.depth
        )
    biases = () if (bias := site.constant(4 if blockwise else 2)) is None else (bias,)
    weights = Weights(filter_, call.input(1), biases, (stored, *biases), blockwise)
    return Layer(
        shape,
        weights,
        site.source(),
        call.input(),
        call.output,
        activation_range(call),
        site.result,
        call.output,
        operations=(site.operation,),
    )
