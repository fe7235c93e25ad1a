"""Interpolation along one axis: a table of what each output blends, and the blending.

The table is made in each run, since it depends on the extents. For each tap it has a row of int32 offsets
and a row of float32 weights. An offset of -1 in the first row marks an output that lies outside the input.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from llvmlite import ir

from nnsched.kernels.cpu.native.numbers import widened
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import (
    ELEMENTS,
    float32_at,
    int32_at,
    load,
    load_scalar,
    set_float32,
    set_int32,
    size_of,
    store,
)
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import builder, staged
from nnsched.kernels.simd.value import (
    F32,
    F64,
    I32,
    I64,
    Value,
    at_least,
    clamp,
    intrinsic,
    multiply_add,
    select,
    splat,
)


class Table(NamedTuple):
    address: Address
    taps: int
    entries: int


class Taps(NamedTuple):
    """Fills in the outputs from `start` to `stop`, of `size`. The input has `extent` points, `stride` apart.

    Each output has `spread` entries, for elements that lie side by side. `reals` has four float64: the
    scale, or zero for the ratio of the extents; the cubic coefficient; and the two ends of the crop.
    """

    table: Table
    start: int
    stop: int
    size: int
    extent: int
    stride: int
    spread: int
    element_bytes: int
    reals: Address


class Blend(NamedTuple):
    """Takes the entries from `start` to `stop`, counting on through planes that are `plane` bytes apart.

    Each entry gives `width` elements, which is one or at least a vector. A marked entry gives `outside`.
    """

    table: Table
    target: Address
    source: Address
    start: int
    stop: int
    plane: int
    width: int
    outside: Address


def cubic_weight(distance: Value, a: Any) -> Value:
    """Keys's cubic convolution kernel."""
    d = intrinsic("fabs", distance)
    far = select(d < 2, a * (d - 1) * (d - 2) * (d - 2), 0.0)
    return select(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, far)


def _position(grid: str, step: Value, size: Value, extent: Value, scale: Value, reals: list[Value]) -> Value:
    """The same steps in float64 as the definition takes, so that ties fall the same way."""
    given, _, start, end = reals
    centred, is_single = (step + 0.5) / scale, size.equals(1)
    match grid:
        case "ASYMMETRIC":
            return step / scale
        case "TF_HALF_PIXEL_FOR_NN":
            return centred
        case "ALIGN_CORNERS":
            return select(is_single, step, step * (extent - 1) / (size - 1))
        case "TF_CROP_AND_RESIZE":
            return (start + select(is_single, 0.5, step / (size - 1)) * (end - start)) * (extent - 1)
        case "PYTORCH_HALF_PIXEL":
            return select(is_single, step, centred - 0.5)
        case "HALF_PIXEL_SYMMETRIC":
            return select(given > 0, extent / 2 * (1 - size / (extent * scale)), 0.0) + centred - 0.5
    return centred - 0.5


def _first_tap(filter_: str, position: Value, taps: Value) -> Value:
    if filter_ in ("LINEAR", "CUBIC"):
        return intrinsic("floor", position) + 1 - (taps >> 1)
    snapped = intrinsic("rint", position * 1e6) / 1e6
    shift = {"ROUND_PREFER_FLOOR": -0.5, "ROUND_PREFER_CEIL": 0.5}.get(filter_, 0)
    return intrinsic("ceil" if filter_ in ("ROUND_PREFER_FLOOR", "CEIL") else "floor", snapped + shift)


@Kernel
def find_taps(filter_: str, grid: str, antialias: bool, exclude_outside: bool) -> Callable[[Taps], None]:
    crops = grid == "TF_CROP_AND_RESIZE"

    def reals_of(p: Any) -> list[Value]:
        return [load_scalar(p.reals + 8 * at, "int64").bits_as(F64) for at in range(4)]

    @staged
    def locate(p: Any, step: Value) -> tuple[Value, Value, Value, Value]:
        size, extent, reals = p.size.to(F64), p.extent.to(F64), reals_of(p)
        scale = select(reals[0] > 0, reals[0], size / extent)
        position = _position(grid, step.to(F64), size, extent, scale, reals)
        narrowing = clamp(scale, 1 / (2 * extent) if antialias else 1, 1)
        is_outside = (position < 0) | (position > extent - 1)
        position = clamp(position, -(2.0**40), 2.0**40)
        return position, narrowing, _first_tap(filter_, position, p.table.taps).to(I64), is_outside

    @staged
    def weigh(p: Any, point: Value, position: Value, narrowing: Value) -> Value:
        distance = intrinsic("fabs", point.to(F64) - position) * narrowing
        weight = cubic_weight(distance, reals_of(p)[1]) if filter_ == "CUBIC" else at_least(1 - distance, 0)
        return (select((point >= 0) & (point < p.extent), weight, 0.0) if exclude_outside else weight).to(F32)

    def run(p: Taps) -> None:
        table = p.table
        for step in range(p.start, p.stop):
            position, narrowing, first, is_outside = locate(p, step)
            total = 0.0
            for point in range(first, first + table.taps):
                total += weigh(p, point, position, narrowing)
            for tap in range(table.taps):
                offset = min(max(first + tap, 0), p.extent - 1) * p.stride
                row, is_marked = table.address + 8 * tap * table.entries, crops and is_outside and tap == 0
                weight = weigh(p, first + tap, position, narrowing) / total
                for at in range(p.spread):
                    set_int32(row, step * p.spread + at, -1 if is_marked else offset + at * p.element_bytes)
                    set_float32(row, table.entries + step * p.spread + at, weight)

    return run


def _stored(value: Value, dtype: str, limits: tuple[float, float] | None) -> Value:
    """Integers saturate, with NaN as zero, and halves go to the even one."""
    if limits:
        value = intrinsic("rint", clamp(select(value.equals(value), value, 0.0), *limits))
        value = value.to(I64 if limits[1] >= 2**31 else I32)
    return value.to(ELEMENTS[dtype])


def _gathered(base: Value, offsets: Value, dtype: str) -> Value:
    """A vector of the elements at these offsets, none of which is negative."""
    assert offsets.lanes
    vector = ir.VectorType(ELEMENTS[dtype], offsets.lanes)(ir.Undefined)
    for lane in map(I32, range(offsets.lanes)):
        offset = Value(builder().extract_element(offsets.ir, lane)).to(I64, unsigned=True)
        vector = builder().insert_element(vector, load_scalar(base + offset, dtype).ir, lane)
    return Value(vector)


def _looped(step: Callable[[Value, Value], Value], start: int, stop: Value, value: Value) -> Value:
    """Like `reduce` over a range that only the run knows, and that is not empty."""
    b = builder()
    before, loop, after = b.block, b.append_basic_block(), b.append_basic_block()
    b.branch(loop)
    b.position_at_end(loop)
    at, carried = b.phi(I64), b.phi(value.ir.type)
    result, following = step(Value(carried), Value(at)), Value(at) + 1
    for phi, first, later in ((at, I64(start), following), (carried, value.ir, result)):
        phi.add_incoming(first, before)
        phi.add_incoming(later.ir, b.block)
    b.cbranch((following < stop).ir, loop, after)
    b.position_at_end(after)
    return result


@Kernel
def blend(
    source: str, result: str, limits: tuple[float, float] | None, taps: int | None, crops: bool
) -> Callable[[Blend], None]:
    """`limits` are those of an integer result. One tap copies, and `taps` is None if only the table tells."""
    lanes, source_bytes, result_bytes = target.current().lanes, size_of(source), size_of(result)

    def tap_of(
        p: Any, plane: Value, entry: Value, tap: Any, x: Value | None, count: Value | None
    ) -> tuple[Value, Value, Value]:
        """Its offsets, elements and weights: along the row at `x`, or else for several entries."""
        row = p.table.address + 4 * (2 * tap * p.table.entries + entry)
        weights = row + 4 * p.table.entries
        offsets = load(row, "int32", count) if x is None else int32_at(row, 0)
        inside = at_least(offsets, 0) if crops else offsets
        if x is None:
            return offsets, _gathered(plane, inside, source), load(weights, count=count)
        return offsets, load(plane + inside + x * source_bytes, source), float32_at(weights, 0)

    def compute(p: Any, to: Value, plane: Value, entry: Value, x: Value | None, count: Value | None) -> None:
        def added(total: Any, tap: Any) -> Value:
            _, elements, weights = tap_of(p, plane, entry, tap, x, count)
            values = widened(elements, source).to(F32, unsigned=source == "uint32")
            return values * weights if total is None else multiply_add(values, weights, total)

        offsets, elements, _ = tap_of(p, plane, entry, 0, x, count)
        if taps != 1:
            total = added(None, 0)
            total = reduce(added, range(1, taps), total) if taps else _looped(added, 1, p.table.taps, total)
            elements = _stored(total, result, limits)
        if crops:
            elements = select(offsets < 0, splat(load_scalar(p.outside, result)), elements)
        store(to, elements, count)

    along_row = staged(lambda p, to, plane, entry, x: compute(p, to, plane, entry, x, None))
    along_table = staged(lambda p, to, plane, entry, count=None: compute(p, to, plane, entry, None, count))

    def run(p: Blend) -> None:
        entries = p.table.entries
        for number in range(p.start // entries, (p.stop + entries - 1) // entries):
            plane, rows = p.source + number * p.plane, p.target + number * entries * p.width * result_bytes
            start, stop = max(p.start - number * entries, 0), min(p.stop - number * entries, entries)
            if p.width == 1:
                rest = (stop - start) % lanes
                for entry in range(start, stop - rest, lanes):
                    along_table(p, rows + entry * result_bytes, plane, entry)
                if rest:
                    along_table(p, rows + (stop - rest) * result_bytes, plane, stop - rest, rest)
                continue
            for entry in range(start, stop):
                to = rows + entry * p.width * result_bytes
                for x in range(0, p.width, lanes):
                    back = min(x, p.width - lanes)
                    along_row(p, to + back * result_bytes, plane, entry, back)

    return run
