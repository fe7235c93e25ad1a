"""Convolutions and matrix products that are not plain layers."""

import itertools
from dataclasses import replace

import numpy as np

from nnsched.graph.sizes import all_same, divide_up, larger
from nnsched.graph.types import ChannelScales, Extents, Kind
from nnsched.kernels.lowering.decompositions.decomposer import FLOAT, Decomposer, Decomposition
from nnsched.kernels.lowering.decompositions.layouts import channels_last
from nnsched.kernels.lowering.decompositions.movement import padded, sliced
from nnsched.kernels.lowering.layer import CONVOLUTIONS, is_layer
from nnsched.kernels.lowering.sites import Site, is_real
from nnsched.ops.families import convolution, transposed_convolution
from nnsched.ops.families.dense import dense_geometry
from nnsched.ops.windows import Sweep

_MAX_TAPS = 256
"""Tap by tap, each takes several commands."""


def _transposed_convolution(decomposer: Decomposer, site: Site) -> bool:
    """A plain convolution gives each input pixel's block of outputs as channels, to be spread out."""
    if channels_last(decomposer, site):
        return True
    call, filter_, bias = site.call, site.constant(1), site.constant(2)
    shape = transposed_convolution.geometry(call)
    down, across, weights = shape.down, shape.across, call.input(1)
    mostly_gaps = any(sweep.stride > 4 * sweep.taps for sweep in (down, across))
    if filter_ is None or not site.are_constant([2]) or mostly_gaps:
        return False
    (height, top, bottom), (width, left, right) = _blocks(down), _blocks(across)
    margins = (0, 0), (0, height * down.stride - down.taps), (0, width * across.stride - across.taps), (0, 0)
    split = np.pad(filter_, margins, constant_values=weights.zero_point)
    split = split.reshape(shape.outputs, height, down.stride, width, across.stride, shape.inputs)[
        :, ::-1, :, ::-1
    ]
    filter_, phases = (
        split.transpose(2, 4, 0, 1, 3, 5).reshape(-1, height, width, shape.inputs),
        down.stride * across.stride,
    )
    channels = weights.channels and ChannelScales(0, weights.channels.scales * phases)
    blocks = decomposer.add(
        "CONV_2D",
        site.source(),
        decomposer.tensor(replace(weights, shape=filter_.shape, channels=channels), filter_),
        None
        if bias is None
        else decomposer.tensor(call.input(2).with_shape((len(filter_),)), np.tile(bias, phases)),
        to=call.output,
        activation=call["activation"],
        pad_top=top,
        pad_bottom=bottom,
        pad_left=left,
        pad_right=right,
    )
    batch, rows, columns, _ = decomposer.type(blocks).extents
    spread = decomposer.add(
        "RESHAPE", blocks, shape=(batch, rows, columns, down.stride, across.stride * shape.outputs)
    )
    spread = decomposer.add("TRANSPOSE", spread, perm=(0, 1, 3, 2, 4))
    whole: Extents = batch, rows * down.stride, columns * across.stride, shape.outputs
    if all_same((*whole, down.before, across.before), (*shape.output_shape, 0, 0)):
        decomposer.add("RESHAPE", spread, to=site.result, shape=whole)
    else:
        begin = 0, down.before, across.before, 0
        decomposer.add(
            "SLICE",
            decomposer.add("RESHAPE", spread, shape=whole),
            to=site.result,
            begin=begin,
            size=shape.output_shape,
        )
    return True


def _blocks(sweep: Sweep) -> tuple[int, int, int]:
    """Along one axis, the plain convolution's taps and its padding before and after."""
    taps, blocks = (
        divide_up(sweep.taps, sweep.stride),
        divide_up(sweep.before + sweep.source, sweep.stride),
    )
    return taps, taps - 1, larger(0, blocks - sweep.target)


def _matmul(decomposer: Decomposer, site: Site) -> bool:
    call, (x, y) = site.call, site.operation.reads
    if call["adj_x"]:
        *batch, rows, columns = range(len(call.shape()))
        decomposer.add(
            "BATCH_MATMUL",
            decomposer.add("TRANSPOSE", x, perm=(*batch, columns, rows)),
            y,
            to=site.result,
            adj_y=call["adj_y"],
        )
        return True
    if (
        is_layer(site)
        or not all(map(is_real, call.inputs))
        or call.input(0).kind is call.input(1).kind is Kind.FLOAT32
    ):
        return False
    decomposer.convert(
        decomposer.add(
            "BATCH_MATMUL", decomposer.convert(x, FLOAT), decomposer.convert(y, FLOAT), adj_y=call["adj_y"]
        ),
        site.result,
    )
    return True


def _is_float_but_no_layer(site: Site) -> bool:
    return not is_layer(site) and all(type_.kind is Kind.FLOAT32 for type_ in filter(None, site.call.inputs))


def _dense_with_late_weights(decomposer: Decomposer, site: Site) -> bool:
    if not _is_float_but_no_layer(site):
        return False
    shape, bias = dense_geometry(site.call), site.input(2)
    rows = decomposer.add("RESHAPE", site.source(), shape=(shape.rows, shape.depth))
    sums = decomposer.add("BATCH_MATMUL", rows, site.source(1), adj_y=True)
    sums = decomposer.add(
        "ADD", sums, decomposer.number(0) if bias is None else bias, activation=site.call["activation"]
    )
    decomposer.add("RESHAPE", sums, to=site.result, shape=site.call.output.extents)
    return True


def _tap_by_tap(decomposer: Decomposer, site: Site) -> bool:
    """A convolution as a sum of products of shifted images, for weights that cannot be packed ahead."""
    shape = convolution.geometry(site.call)
    down, across, is_depthwise = shape.down, shape.across, site.operation.kind == "DEPTHWISE_CONV_2D"
    suits = _is_float_but_no_layer(site) and (is_depthwise or shape.groups == 1)
    if not suits or down.taps * across.taps > _MAX_TAPS:
        return False
    sums, everything, bias = decomposer.number(0), slice(None), site.input(2)
    taps = itertools.product(down.overlaps(), across.overlaps())
    for (row, to_rows, from_rows), (column, to_columns, from_columns) in taps:
        patch = sliced(decomposer, site.source(), everything, from_rows, from_columns)
        tap = sliced(decomposer, site.source(1), everything, slice(row, row + 1), slice(column, column + 1))
        product = _times_tap(decomposer, patch, tap, is_depthwise)
        rows = to_rows.start, down.target - to_rows.stop
        columns = to_columns.start, across.target - to_columns.stop
        sums = decomposer.add("ADD", sums, padded(decomposer, product, [(0, 0), rows, columns, (0, 0)]))
    sums = decomposer.add("BROADCAST_TO", sums, shape=shape.output_shape)  # Every tap may lie in the padding.
    bias = decomposer.number(0) if bias is None else bias
    decomposer.add("ADD", sums, bias, to=site.result, activation=site.call["activation"])
    return True


def _times_tap(decomposer: Decomposer, patch: int, tap: int, is_depthwise: bool) -> int:
    *pixels, depth = decomposer.type(patch).extents
    if is_depthwise:
        inputs = decomposer.add("RESHAPE", patch, shape=(-1, depth, 1))
        product = decomposer.add("MUL", inputs, decomposer.add("RESHAPE", tap, shape=(depth, -1)))
    else:
        rows = (decomposer.add("RESHAPE", each, shape=(-1, depth)) for each in (patch, tap))
        product = decomposer.add("BATCH_MATMUL", *rows, adj_y=True)
    return decomposer.add("RESHAPE", product, shape=(*pixels, -1))


DECOMPOSITIONS: dict[str, Decomposition] = {
    **dict.fromkeys(
        CONVOLUTIONS,
        lambda decomposer, site: channels_last(decomposer, site) or _tap_by_tap(decomposer, site),
    ),
    "TRANSPOSE_CONV_2D": _transposed_convolution,
    "BATCH_MATMUL": _matmul,
    "FULLY_CONNECTED": _dense_with_late_weights,
}
