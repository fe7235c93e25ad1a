"""One pass of a run over the main graph or a subgraph."""

from collections.abc import Sequence
from typing import NamedTuple

from nnsched.core.fence import Fence
from nnsched.devices.interface import Slot
from nnsched.plan.layout import Layout
from nnsched.plan.plan import Partition
from nnsched.runtime.run import Run


class Frame(NamedTuple):
    run: Run
    partition: Partition
    layout: Layout
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    gate: Sequence[Fence]
    """No stage starts before these have signalled."""
    done: Fence
