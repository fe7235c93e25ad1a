"""The loop timeout of WHILE."""

from collections.abc import Callable
from typing import NamedTuple

from nnsched.kernels.cpu.native.system import now
from nnsched.kernels.simd.access import int64_at, set_int64
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address


class Timer(NamedTuple):
    """Both are in nanoseconds."""

    timeout: Address
    end: Address


@Kernel
def start_timer() -> Callable[[Timer], None]:
    def run(p: Timer) -> None:
        set_int64(p.end, 0, now() + int64_at(p.timeout, 0))

    return run


@Kernel
def check_timer() -> Callable[[Timer], int]:
    def run(p: Timer) -> int:
        return int(now() > int64_at(p.end, 0))

    return run
