"""One step of a gated recurrent unit, after the matrix products."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import load, store
from nnsched.kernels.simd.functions import logistic, tanh
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged
from nnsched.kernels.simd.value import Value, multiply_add


class Unit(NamedTuple):
    """Each row of `gates` and `recalled` has three parts: update, reset and candidate."""

    target: Address
    gates: Address
    recalled: Address
    state: Address
    batch: int
    units: int


@Kernel
def gru_unit(stage: str) -> Callable[[Unit], None]:
    """A "reset" of the state and then an "update"; or "both" in one, with the reset after the product."""
    lanes = target.current().lanes

    @staged
    def step(p: Any, row: Value, unit: Value) -> None:
        count, offset = p.units - unit, 4 * (row * p.units + unit)

        def part(sums: Value, number: int) -> Value:
            return load(sums + 4 * ((3 * row + number) * p.units + unit), count=count)

        update, reset = (logistic(part(p.gates, at) + part(p.recalled, at)) for at in (0, 1))
        state = load(p.state + offset, count=count)
        if stage == "reset":
            store(p.target + offset, reset * state, count)
            return
        news = tanh(multiply_add(part(p.recalled, 2), reset if stage == "both" else 1.0, part(p.gates, 2)))
        store(p.target + offset, multiply_add(update, state - news, news), count)

    def run(p: Unit) -> None:
        for row in range(p.batch):
            for unit in range(0, p.units, lanes):
                step(p, row, unit)

    return run
