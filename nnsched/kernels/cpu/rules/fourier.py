"""The discrete Fourier transform."""

import math

from nnsched.graph.sizes import clamped, divide_up, smaller
from nnsched.kernels.cpu.native.fft import GROWTH, TABLE_BYTES, Plan, Transform, plan_transform, transform
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.lowering.sites import Site, all_real
from nnsched.kernels.simd import target
from nnsched.kernels.simd.kernel import Call
from nnsched.ops.movement import axis_of

_BATCH_POINTS = 1 << 15
"""Signals are taken together while they have no more points than this, and so stay in the cache."""


def _dft(places: Places, site: Site) -> None:
    call, assembler, axis, lanes = site.call, places.assembler, axis_of(site.call), target.current().lanes
    shape, length, inverse = call.shape(), call["length"], bool(call["inverse"])
    inner, to_real = math.prod(shape[axis + 1 : -1]), inverse and bool(call["onesided"])
    signals = math.prod(shape[:axis]) * inner
    points = clamped(_BATCH_POINTS, GROWTH * length, lanes * GROWTH * length)
    # Planes a power of two apart would compete for the same lines of the cache.
    plane = 4 * lanes * (2 * divide_up(points, 2 * lanes) + 1)
    plan = Plan(assembler.buffer(TABLE_BYTES * length), length, assembler.scratch(4 * plane), plane)
    given = smaller(shape[axis], length // 2 + 1 if to_real else length)
    geometry = inner, shape[axis], given, call.output.extents[axis]
    variant = call.output.dtype.name, bool(shape[-1] == 1), to_real, inverse

    def part(start: int, stop: int) -> list[Call]:
        record = Transform(plan, places[site.result], places[site.source()], start, stop, *geometry)
        return [transform(record, *variant)]

    assembler.command([[plan_transform(plan)]], 10 * length)
    assembler.share(signals, 12 * signals * length, part, step=lanes)


RULES = {"DFT": Rule(_dft, all_real)}
