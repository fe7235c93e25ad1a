"""Reductions of 64-bit integers, which wrap round as they do in numpy."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from nnsched.kernels.simd.access import int64_at, set_int64
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged
from nnsched.kernels.simd.value import at_least, at_most

_COMBINE = {"sum": operator.add, "product": operator.mul, "max": at_least, "min": at_most}


class Total(NamedTuple):
    """From [outer, length, inner] to [outer, inner]. The length is not zero."""

    target: Address
    source: Address
    outer: int
    length: int
    inner: int


@Kernel
def total(name: str) -> Callable[[Total], None]:
    combine = staged(_COMBINE[name])

    def run(p: Total) -> None:
        for i in range(p.outer):
            to, source = p.target + 8 * i * p.inner, p.source + 8 * i * p.length * p.inner
            for x in range(p.inner):
                set_int64(to, x, int64_at(source, x))
            for j in range(1, p.length):
                for x in range(p.inner):
                    set_int64(to, x, combine(int64_at(to, x), int64_at(source, j * p.inner + x)))

    return run
