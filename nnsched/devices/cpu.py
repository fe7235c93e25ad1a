"""The processor as a device."""

import os

from nnsched.devices.interface import Capability, Costs
from nnsched.devices.reference import ReferenceDevice


class CpuDevice(ReferenceDevice):
    capabilities = Capability.EXTERNALLY_MANAGED_MEMORY | Capability.MULTI_AXIS_PACKING
    costs = Costs(launch_seconds=50e-6)

    def __init__(self, threads: int | None = None) -> None:
        super().__init__()
        self.name = "cpu"
        self.threads = threads or len(os.sched_getaffinity(0))
