"""Running sums along an axis."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import load, load_scalar, size_of, store
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged
from nnsched.kernels.simd.value import Value


class Scan(NamedTuple):
    """Each plane has `length` rows of `inner` elements. `plane` and `step` are their strides in bytes."""

    target: Address
    source: Address
    planes: int
    plane: int
    length: int
    step: int
    inner: int


@Kernel
def running_sum(dtype: str, is_narrow: bool) -> Callable[[Scan], None]:
    """`is_narrow` says that `inner` is 1, where a scalar is quicker than one lane."""
    lanes, size = target.current().lanes, size_of(dtype)

    @staged
    def fetch(address: Value, count: Value) -> Value:
        return load_scalar(address, dtype) if is_narrow else load(address, dtype, count)

    put = staged(lambda address, total, count: store(address, total, None if is_narrow else count))
    add = staged(operator.add)

    def run(p: Scan) -> None:
        for plane in range(p.planes):
            for x in range(0, p.inner, lanes):
                offset, count = plane * p.plane + x * size, p.inner - x
                total = fetch(p.source + offset, count)
                put(p.target + offset, total, count)
                for _ in range(1, p.length):
                    offset += p.step
                    total = add(total, fetch(p.source + offset, count))
                    put(p.target + offset, total, count)

    return run
