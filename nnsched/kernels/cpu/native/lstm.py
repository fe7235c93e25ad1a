"""One step of an LSTM's cell, after the matrix products."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import load, store
from nnsched.kernels.simd.functions import logistic, tanh
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged
from nnsched.kernels.simd.value import Value, clamp, multiply_add


class Cell(NamedTuple):
    """`sums` and `peepholes` hold the gates in the order input, forget, cell, output."""

    sums: Address
    peepholes: Address
    state: Address
    hidden: Address
    hidden_row: int
    batch: int
    units: int
    clip: float


@Kernel
def lstm_cell() -> Callable[[Cell], None]:
    lanes = target.current().lanes

    @staged
    def update(p: Any, row: Value, unit: Value) -> None:
        count, address = p.units - unit, p.state + 4 * (row * p.units + unit)

        def gate_sum(gate: int, state: Value) -> Value:
            total = load(p.sums + 4 * ((4 * row + gate) * p.units + unit), count=count)
            return multiply_add(state, load(p.peepholes + 4 * (gate * p.units + unit), count=count), total)

        state = load(address, count=count)
        admit, keep, news = (
            logistic(gate_sum(0, state)),
            logistic(gate_sum(1, state)),
            tanh(gate_sum(2, state)),
        )
        state = clamp(keep * state + admit * news, -p.clip, p.clip)
        store(address, state, count)
        store(p.hidden + row * p.hidden_row + 4 * unit, logistic(gate_sum(3, state)) * tanh(state), count)

    def run(p: Cell) -> None:
        for row in range(p.batch):
            for unit in range(0, p.units, lanes):
                update(p, row, unit)

    return run
