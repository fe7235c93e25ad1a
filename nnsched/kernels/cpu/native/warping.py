"""Samples a channels-last image at the points of a grid.

A vector of points at a time, it lists the corners that each point blends: a vector of offsets in the image
and a vector of weights for each corner. Then it takes the points in turn, with their channels as vectors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from nnsched.kernels.cpu.native.resampling import cubic_weight
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import (
    ELEMENTS,
    float32_at,
    int32_at,
    int64_at,
    load,
    size_of,
    store,
)
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged
from nnsched.kernels.simd.value import (
    F32,
    F64,
    I32,
    Value,
    at_least,
    clamp,
    intrinsic,
    multiply_add,
    select,
    splat,
)

_FAR = 2.0**40


class Warp(NamedTuple):
    """Takes the points from `start` to `stop`. Each image has `points` of them, and `image_bytes`.

    `extents` lists the spatial axes from the innermost outwards. `corners` has two vectors for each corner.
    """

    target: Address
    image: Address
    grid: Address
    start: int
    stop: int
    points: int
    image_bytes: int
    extents: Address
    channels: int
    corners: Address


def _folded(positions: Value, extent: Value, beyond: str, aligned: bool) -> Value:
    if beyond == "REFLECTION":
        low, span = (0, extent - 1) if aligned else (-0.5, extent)
        period, shifted = at_least(2 * span, 1), positions - low
        phase = shifted - intrinsic("floor", shifted / period) * period
        positions = low + span - intrinsic("fabs", phase - span)
    return clamp(positions, 0, extent - 1)


def _weights(distances: Value, taps: int) -> Value:
    if taps == 4:
        return cubic_weight(distances, -0.75).to(F32)
    return (1 - intrinsic("fabs", distances)).to(F32) if taps == 2 else splat(Value(F32(1)))


def _taps(
    coordinates: Value, extent: Value, taps: int, beyond: str, aligned: bool
) -> list[tuple[Value, Value]]:
    """Pixels and their weights. Positions are float64, so that ties fall as in the definition."""
    shares = (clamp(select(coordinates.equals(coordinates), coordinates, 0.0), -_FAR, _FAR).to(F64) + 1) / 2
    positions = shares * (extent - 1) if aligned else shares * extent - 0.5
    is_folded = beyond != "ZEROS" and taps < 4
    positions = _folded(positions, extent, beyond, aligned) if is_folded else positions
    nearest, found = intrinsic("rint" if taps == 1 else "floor", positions), []
    for step in range(-((taps - 1) // 2), taps // 2 + 1):
        weights = _weights(nearest + step - positions, taps)
        pixels = _folded(nearest + step, extent, "BORDER" if is_folded else beyond, aligned)
        if beyond == "ZEROS":
            weights = select(pixels.equals(nearest + step), weights, 0.0)
        found.append((pixels.to(I32), weights))
    return found


@Kernel
def warp(dtype: str, rank: int, taps: int, beyond: str, aligned: bool) -> Callable[[Warp], None]:
    lanes, vector, size = target.current().lanes, target.current().vector_bytes, size_of(dtype)
    corners, unrolled = taps**rank, taps ** min(rank, 2)

    @staged
    def begin(p: Any) -> None:
        store(p.corners, splat(Value(I32(0))))
        store(p.corners + vector, splat(Value(F32(1))))

    @staged
    def axis_taps(p: Any, first: Value, count: Value, axis: Value, extent: Value) -> Any:
        points = load(p.grid + first * rank * size, dtype, count * rank, rank * lanes)
        coordinates = points.pick(range(0, rank * lanes, rank))
        for at in range(1, rank):
            coordinates = select(axis.equals(at), points.pick(range(at, rank * lanes, rank)), coordinates)
        return tuple(_taps(coordinates.to(F32), extent.to(F64), taps, beyond, aligned))

    @staged
    def branch(p: Any, corner: Value, known: Value, found: Any, stride: Value) -> None:
        """Makes of one corner as many as the next axis has taps."""
        to = p.corners + 2 * vector * corner
        offsets, shares = load(to, "int32"), load(to + vector)
        for at, (pixels, weights) in enumerate(found):
            store(to + 2 * vector * at * known, offsets + pixels * stride)
            store(to + 2 * vector * at * known + vector, shares * weights)

    @staged
    def added(total: Value, image: Value, entry: Value, count: Value) -> Value:
        for at in range(unrolled):
            weight = splat(float32_at(entry, (2 * at + 1) * lanes))
            values = load(image + int32_at(entry, 2 * at * lanes), dtype, count).to(F32)
            total = multiply_add(select(weight.equals(0), 0.0, values), weight, total)
        return total

    zeros = staged(lambda: splat(Value(F32(0))))
    put = staged(lambda to, total, count: store(to, total.to(ELEMENTS[dtype]), count))

    def run(p: Warp) -> None:
        first = p.start
        while first < p.stop:
            number = first // p.points
            count = min(lanes, p.stop - first, (number + 1) * p.points - first)
            image = p.image + number * p.image_bytes
            begin(p)
            known, stride = 1, p.channels * size
            for axis in range(rank):
                extent = int64_at(p.extents, axis)
                found = axis_taps(p, first, count, axis, extent)
                for corner in range(known):
                    branch(p, corner, known, found, stride)
                known, stride = known * taps, stride * extent
            for lane in range(count):
                for channel in range(0, p.channels, lanes):
                    total, at = zeros(), (first + lane) * p.channels + channel
                    for corner in range(0, corners, unrolled):
                        entry = p.corners + 2 * vector * corner + 4 * lane
                        total = added(total, image + channel * size, entry, p.channels - channel)
                    # A whole vector is quicker to write, and the next points overwrite what is too much.
                    put(p.target + at * size, total, p.stop * p.channels - at)
            first += count

    return run
