"""Resizing of images."""

import math

import numpy as np

from nnsched.kernels.cpu.native.resize import BLEND_BYTES, Resize, resize
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.lowering.sites import Site, all_real
from nnsched.kernels.simd import target
from nnsched.kernels.simd.kernel import Call
from nnsched.ops.families.resize import bilinear_sources, nearest_sources


def _emit(places: Places, site: Site) -> None:
    call, assembler, bilinear = site.call, places.assembler, site.operation.kind == "RESIZE_BILINEAR"
    source, to = places.view(site.source()), places.view(site.result)
    batch, rows, columns, channels = call.output.extents

    def blends(axis: int, images: int) -> int:
        first, second, weight = (
            bilinear_sources(call, axis) if bilinear else (nearest_sources(call, axis),) * 3
        )
        entries = np.zeros((images, len(first), 3), np.int32)
        entries[..., :2] = np.column_stack([first, second]) * source.strides[axis]
        entries[..., :2] += (np.arange(images, dtype=np.int32) * source.strides[0])[:, None, None]
        entries[..., 2] = weight.astype(np.float32).view(np.int32)
        return assembler.numbers(entries)

    down, across = blends(1, batch), blends(2, 1)

    def part(start: int, stop: int) -> list[Call]:
        result = to.address + start * columns * channels * to.storage.size
        geometry = down + start * BLEND_BYTES, stop - start, across, columns, channels
        return [resize(Resize(result, source.address, *geometry, to.coding), bilinear, to.storage)]

    assembler.share(
        batch * rows, 10 * batch * rows * columns * math.ceil(channels / target.current().lanes), part
    )


RULES = dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), Rule(_emit, all_real))
