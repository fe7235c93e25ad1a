"""Shows a net's buffers to the devices with PRE_IMPORT_IO_TENSORS that will read or write them."""

import logging
from collections.abc import Iterable

from nnsched.devices.capabilities import Capability
from nnsched.graph.types import Array
from nnsched.plan.plan import Plan

_log = logging.getLogger("nnsched")


def pre_import(plan: Plan, inputs: Iterable[Array], outputs: Iterable[Array]) -> None:
    """A buffer that a device fails to import is still good to run with."""
    graph = plan.main.graph
    # The graph's last inputs and outputs may be state, which has no buffers.
    for index, buffer in (
        *zip(graph.inputs, inputs, strict=False),
        *zip(graph.outputs, outputs, strict=False),
    ):
        for device in dict.fromkeys(
            plan.steps[role.step].device for role in plan.main.boundaries[index].roles
        ):
            if Capability.PRE_IMPORT_IO_TENSORS in device.capabilities:
                try:
                    device.import_buffer(buffer)
                except Exception:
                    _log.exception("device %s failed to import %s", device.name, graph.describe(index))
