"""Sampling of images at positions that are data."""

import math

from nnsched.graph.sizes import divide_up
from nnsched.kernels.cpu.native.warping import Warp, warp
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.lowering.sites import Site, all_real
from nnsched.kernels.simd import target
from nnsched.kernels.simd.kernel import Call
from nnsched.ops.families.warping import TAPS, Beyond


def _grid_sample(places: Places, site: Site) -> None:
    call, assembler, dtype = site.call, places.assembler, site.call.output.dtype
    (batch, *spatial, channels), points = call.shape(), math.prod(call.shape(1)[1:-1])
    tensors, taps = (places[site.result], places[site.source()], places[site.source(1)]), TAPS[call["blend"]]
    corners, image_bytes = taps ** len(spatial), math.prod(spatial) * channels * dtype.itemsize
    geometry = points, image_bytes, assembler.numbers(spatial[::-1], "int64"), channels
    variant = dtype.name, len(spatial), taps, Beyond(call["beyond"]).name, bool(call["align_corners"])

    def part(start: int, stop: int) -> list[Call]:
        scratch = assembler.scratch(2 * corners * target.current().vector_bytes)
        return [warp(Warp(*tensors, start, stop, *geometry, scratch), *variant)]

    cycles = 10 + 3 * corners * divide_up(channels, target.current().lanes)
    assembler.share(batch * points, batch * points * cycles, part)


RULES = {"GRID_SAMPLE": Rule(_grid_sample, all_real)}
