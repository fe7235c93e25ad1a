"""Operations that make a tensor from nothing but its shape and a few numbers."""

import numpy as np

from nnsched.core.errors import Error
from nnsched.kernels.cpu.commands import failing
from nnsched.kernels.cpu.native.generation import SEED_BYTES, Noise, Range, arange, noise
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.lowering.sites import Site
from nnsched.kernels.simd.kernel import Call
from nnsched.ops.families.generation import whole_numbers


def _range(places: Places, site: Site) -> None:
    result, given = site.call.output, (site.call["start"], site.call["delta"])
    whole = whole_numbers(*given) if result.kind.is_float else given
    first, delta = whole or np.array(given, np.float64).view(np.int64).tolist()

    def part(start: int, stop: int) -> list[Call]:
        return [arange(Range(places[site.result], start, stop, first, delta), result.dtype.name, bool(whole))]

    places.assembler.share(result.size, result.size, part)


def _random(places: Places, site: Site) -> None:
    assembler, count, normal = places.assembler, site.call.output.size, bool(site.call["normal"])
    message = f"{site.operation.origin}: the operating system gave no random seed"

    def part(start: int, stop: int) -> list[Call]:
        record = Noise(places[site.result] + 4 * start, stop - start, assembler.scratch(SEED_BYTES))
        return [assembler.fallible(noise(record, normal), failing(Error, message))]

    assembler.share(count, 2000 + count * (2 if normal else 1), part)


RULES = {"RANGE": Rule(_range), "RANDOM": Rule(_random)}
