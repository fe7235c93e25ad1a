"""Runs a net that is to merge its runs while it is still being compiled, to test it and to warm it."""

from collections.abc import Sequence

from nnsched.core.fence import Fence
from nnsched.core.policy import Priority
from nnsched.graph.types import Extents
from nnsched.runtime.batcher import Batcher
from nnsched.runtime.execution import arrays_of
from nnsched.runtime.independence import Row, check_by_trial, sample_row


def rehearse(batcher: Batcher, shapes: tuple[Extents, ...], compilation: Fence) -> None:
    """Blocks. It stops when `compilation` fails."""
    merger = batcher.merger

    def compute(rows: Sequence[Row]) -> Row:
        carrier = merger.carrier(Priority.LOW, None)

        def stop(_: Fence) -> None:
            if compilation.error is not None:
                carrier.abort(compilation.error)

        compilation.add_callback(stop)
        try:
            outputs = merger.launch(carrier, rows)
            carrier.fence.wait_sync()
        finally:
            compilation.remove_callback(stop)
        return arrays_of(outputs)

    graph = merger.plan.main.graph
    check_by_trial(graph, row := sample_row(graph, shapes, 0), sample_row(graph, shapes, 1), compute)
    for size in reversed(batcher.sizes):  # A device that cannot keep them all then keeps the lone run's.
        compute([row] * size)
        batcher.mark_warm(size, shapes)
