"""Interpolation along one axis."""

import math

import numpy as np

from nnsched.graph.sizes import choose, clamped, divide_up, less
from nnsched.kernels.cpu.native.resampling import Blend, Table, Taps, blend, find_taps
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.lowering.sites import Site, is_real
from nnsched.kernels.simd import target
from nnsched.kernels.simd.kernel import Call
from nnsched.ops import signature
from nnsched.ops.families.resampling import Filter, Grid, float32_limits, stored
from nnsched.ops.movement import axis_of


def _tap_count(call: signature.Call) -> int:
    if call["filter"] < Filter.LINEAR:
        return 1
    reach, extent = 2 if call["filter"] == Filter.CUBIC else 1, call.shape()[axis_of(call)]
    if not call["antialias"]:
        return 2 * reach
    scale = call["scale"]
    widened = math.ceil(min(reach / scale, 2**40)) if scale else divide_up(reach * extent, call["size"])
    return 2 * clamped(widened, reach, 2 * reach * extent)


def _resample(places: Places, site: Site) -> None:
    call, assembler, axis, lanes = site.call, places.assembler, axis_of(site.call), target.current().lanes
    shape, size, source, result = call.shape(), call["size"], call.input().dtype, call.output.dtype
    filter_, grid, inner = Filter(call["filter"]), Grid(call["grid"]), math.prod(shape[axis + 1 :])
    # Rows that would not fill a vector are spelt out in the table, element by element.
    spread, width = choose(less(inner, lanes), inner, 1), choose(less(inner, lanes), 1, inner)
    taps, entries, stride = _tap_count(call), size * spread, inner * source.itemsize
    table = Table(assembler.buffer(8 * taps * entries), taps, entries)
    reals = assembler.numbers([call["scale"] or 0, call["cubic_a"], call["start"], call["end"]], "float64")
    antialias, excludes = (
        filter_ >= Filter.LINEAR and bool(call[name]) for name in ("antialias", "exclude_outside")
    )
    outside = assembler.numbers(stored(np.array([call["outside_value"]]), result), result.name)
    types = (f"int{8 * result.itemsize}",) * 2 if filter_ < Filter.LINEAR else (source.name, result.name)
    limits = None if filter_ < Filter.LINEAR or result.kind == "f" else float32_limits(result)
    variant = *types, limits, None if antialias else taps, grid is Grid.TF_CROP_AND_RESIZE

    def fill(start: int, stop: int) -> list[Call]:
        record = Taps(table, start, stop, size, shape[axis], stride, spread, source.itemsize, reals)
        return [find_taps(record, filter_.name, grid.name, antialias, excludes)]

    def part(start: int, stop: int) -> list[Call]:
        tensors = places[site.result], places[site.source()]
        return [blend(Blend(table, *tensors, start, stop, shape[axis] * stride, width, outside), *variant)]

    assembler.share(size, size * taps * (20 + 2 * spread), fill)
    assembler.share(math.prod(shape[:axis]) * entries, call.output.size * (1 + taps) // 2, part)


def _accepts(site: Site) -> bool:
    return all(is_real(each) or not each.kind.is_float for each in (site.call.input(), site.call.output))


RULES = {"RESAMPLE": Rule(_resample, _accepts)}
