"""Resizing of images."""

from nnsched.graph.sizes import divide_up
from nnsched.kernels.cpu.native.resize import BLEND_BYTES, Blends, Resize, list_blends, resize
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.lowering.sites import Site, all_real
from nnsched.kernels.simd import target
from nnsched.kernels.simd.kernel import Call


def _emit(places: Places, site: Site) -> None:
    call, assembler, bilinear = site.call, places.assembler, site.operation.kind == "RESIZE_BILINEAR"
    source, to = places.view(site.source()), places.view(site.result)
    batch, rows, columns, channels = call.output.extents

    def blends(axis: int, images: int) -> int:
        inputs, outputs = call.shape()[axis], call.output.extents[axis]
        table = assembler.buffer(images * outputs * BLEND_BYTES)
        layout = source.strides[axis], images, source.strides[0]
        record = Blends(
            table, inputs, outputs, *layout, call["align_corners"], 0.5 * call["half_pixel_centers"]
        )
        assembler.command([[list_blends(record, bilinear)]], 10 * images * outputs)
        return table

    down, across = blends(1, batch), blends(2, 1)

    def part(start: int, stop: int) -> list[Call]:
        result = to.address + start * columns * channels * to.storage.size
        geometry = down + start * BLEND_BYTES, stop - start, across, columns, channels
        return [resize(Resize(result, source.address, *geometry, to.coding), bilinear, to.storage)]

    assembler.share(
        batch * rows, 10 * batch * rows * columns * divide_up(channels, target.current().lanes), part
    )


RULES = dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), Rule(_emit, all_real))
