"""Runs a depthwise layer, one plane of channels at a time."""

import math

import numpy as np

from nnsched.graph.types import Array
from nnsched.kernels.cpu.assembler import Assembler
from nnsched.kernels.cpu.layers.engine import Band, Engine, Image, band_strides, pixel_table
from nnsched.kernels.cpu.layers.layer import Layer
from nnsched.kernels.cpu.native.depthwise import Depthwise, depthwise
from nnsched.kernels.simd import target
from nnsched.kernels.simd.kernel import Call
from nnsched.kernels.simd.records import Address


def is_depthwise(layer: Layer) -> bool:
    shape = layer.shape
    return shape.groups > 1 and shape.group_inputs == shape.group_outputs == 1


class PlanarEngine(Engine):
    is_channelwise = True

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        across, self._lanes = layer.shape.across, target.current().lanes
        self._width = (
            7
            if math.ceil(across.target / 7) == math.ceil(across.target / 8) and across.target % 7 == 0
            else 8
        )
        self._span = across.taps if across.dilation == 1 and across.taps <= 7 else 1
        self._taps = layer.shape.down.taps * across.taps
        self._plane_weight_bytes = (1 + self._taps) * target.current().vector_bytes
        self.cuts = [*range(0, layer.outputs, self._lanes), layer.outputs]
        self.weight_bytes = (len(self.cuts) - 1) * self._plane_weight_bytes

    def cycles(self, rows: int, channels: int) -> float:
        pixels = rows * math.ceil(self.layer.shape.across.target / self._width) * self._width
        return math.ceil(channels / self._lanes) * pixels * (0.8 * self._taps + self.ending_cycles)

    def source_image(self, address: Address, rows: int, channels: int) -> tuple[Image, int]:
        pixel = target.current().vector_bytes
        plane = (
            rows * self.padded_width | 1
        ) * pixel  # An odd length keeps planes out of each other's cache sets.
        size = (
            math.ceil(channels / self._lanes) * plane + self._width * self.layer.shape.across.stride * pixel
        )
        return Image(address, self.padded_width * pixel, pixel, plane, self.format), size

    def calls(self, assembler: Assembler, band: Band) -> list[Call]:
        layer, source = self.layer, band.source
        down, across = layer.shape.down, layer.shape.across
        weights = assembler.constant(("planar", layer.packing_key), self._packed, *layer.weights.origins)
        weights += band.channels.start // self._lanes * self._plane_weight_bytes
        runs = [
            y * down.dilation * source.row + x * across.dilation * source.pixel
            for y in range(down.taps)
            for x in range(0, across.taps, self._span)
        ]
        pixels = pixel_table(
            assembler, band.rows, across.target, self._width, band_strides(layer, band), wraps=False
        )
        planes, output = math.ceil(len(band.channels) / self._lanes), self.output(band, band.channels)
        record = Depthwise(
            source.address, source.block, planes, *pixels, assembler.numbers(runs), len(runs), weights, output
        )
        return [depthwise(record, self._width, self._span, across.stride, self.ending(band))]

    def _packed(self) -> Array:
        filter_, bias = self.layer.scaled_weights()
        rows = np.pad(
            np.column_stack([bias, filter_.reshape(len(bias), -1)]), [(0, -len(bias) % self._lanes), (0, 0)]
        )
        return rows.reshape(-1, self._lanes, 1 + self._taps).mT
