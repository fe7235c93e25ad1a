"""Depthwise layers, pooling and resizing."""

import math

import numpy as np

from nnsched.graph.types import Array
from nnsched.kernels.cuda.assembler import Assembler, Rule
from nnsched.kernels.cuda.native.language import divisor
from nnsched.kernels.cuda.native.tensors import QUAD
from nnsched.kernels.cuda.native.windows import THREADS, Depthwise, Pool, Resize, depthwise, pool, resize
from nnsched.kernels.cuda.rules.layers import epilogue_of, image_of, source_of
from nnsched.kernels.cuda.rules.statistics import reduce_along
from nnsched.kernels.cuda.views import storage_of, tensor_of, unless_real, view_of
from nnsched.kernels.lowering.formulas import POOLS
from nnsched.kernels.lowering.layer import Layer
from nnsched.kernels.lowering.sites import Site
from nnsched.ops.families.pooling import pool_sweeps
from nnsched.ops.families.resize import bilinear_sources, nearest_sources
from nnsched.ops.numeric import activation_range

_UNROLLED = (3, 3), (5, 5)
_MAX_REACH = 1 << 29


def is_depthwise(layer: Layer) -> bool:
    return layer.shape.group_inputs == 1 and layer.shape.groups > 1


def _packed(layer: Layer) -> Array:
    filter_, bias = layer.scaled_weights()
    channels = np.column_stack([bias, filter_.reshape(layer.outputs, -1)])
    channels = np.pad(channels, [(0, -layer.outputs % QUAD), (0, 0)])
    return channels.reshape(-1, QUAD, channels.shape[1]).mT


def emit_depthwise(assembler: Assembler, layer: Layer) -> None:
    shape, quads = layer.shape, math.ceil(layer.outputs / QUAD)
    pixels, taps = math.prod(shape.output_shape[:3]), (shape.down.taps, shape.across.taps)
    key, (epilogue, output) = ("depthwise", layer.packing_key), epilogue_of(assembler, layer, layer.outputs)
    weights = assembler.constant(key, lambda: _packed(layer), *layer.weights.origins)
    geometry = pixels, divisor(quads), divisor(shape.group_outputs)
    record = Depthwise(source_of(assembler, layer), *geometry, weights, output)
    in_quads = shape.group_outputs == 1 and layer.outputs % QUAD == 0
    variant = storage_of(layer.source_type), in_quads, taps if taps in _UNROLLED else None, epilogue
    assembler.launch(depthwise, record, pixels * quads / THREADS, THREADS, *variant)


def _pool(assembler: Assembler, site: Site) -> None:
    call, statistic = site.call, POOLS[site.operation.kind]
    (batch, height, width, channels), sweeps = call.shape(), pool_sweeps(call)
    windows, bounds = [np.column_stack(sweep.bounds()).tolist() for sweep in sweeps], activation_range(call)
    if windows == [[[0, height]], [[0, width]]] and statistic != "rms":
        to, source = (view_of(assembler, index) for index in (site.result, site.source()))
        reduce_along(assembler, statistic, to, source, (batch, height * width, channels), bounds)
        return
    pixels, quads = call.output.size // channels, math.ceil(channels / QUAD)
    image = image_of(assembler[site.source()], call.input(), channels, *sweeps)
    record = Pool(
        image, pixels, divisor(quads), tensor_of(assembler[site.result], call.output, channels, bounds)
    )
    assembler.launch(pool, record, pixels * quads / THREADS, THREADS, statistic, storage_of(call.output))


def _pool_objection(site: Site) -> str | None:
    reach = max(each.target * each.stride + each.taps for each in pool_sweeps(site.call))
    return "its windows reach too far for 32-bit positions" if reach > _MAX_REACH else unless_real(site)


def _resize(assembler: Assembler, site: Site) -> None:
    call, bilinear = site.call, site.operation.kind == "RESIZE_BILINEAR"
    (batch, rows, columns, channels), (_, height, width, _) = call.output.extents, call.shape()

    def blends(axis: int, stride: int) -> Array:
        near, far, weight = bilinear_sources(call, axis) if bilinear else (nearest_sources(call, axis),) * 3
        words = near * stride, far * stride, weight.astype(np.float32).view(np.int32), near * 0
        return np.column_stack(words).astype(np.int32)

    source = tensor_of(assembler[site.source()], call.input(), channels)
    target = tensor_of(assembler[site.result], call.output, channels)
    pixels, quads = batch * rows * columns, math.ceil(channels / QUAD)
    table = assembler.numbers(np.concatenate([blends(1, width * channels), blends(2, channels)]))
    geometry = pixels, divisor(quads), channels, height * width * channels, divisor(rows), divisor(columns)
    record = Resize(source, target, *geometry, table)
    assembler.launch(resize, record, pixels * quads / THREADS, THREADS, bilinear, storage_of(call.output))


RULES = {
    **dict.fromkeys(POOLS, Rule(_pool, _pool_objection)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), Rule(_resize, unless_real)),
}
