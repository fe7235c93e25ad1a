"""The devices that ship with nnsched, and all that it takes to write another."""

from nnsched.core.levels import FeatureLevel
from nnsched.devices.blocking import BlockingDevice, BlockingStep
from nnsched.devices.buffer import DeviceBuffer
from nnsched.devices.cache import CacheEntry
from nnsched.devices.capabilities import Capability, PrepareOptions
from nnsched.devices.cpu import CpuDevice
from nnsched.devices.faults import Faults, When
from nnsched.devices.interface import Costs, Device, DeviceType, Performance, PreparedStep, Request, Slot
from nnsched.devices.names import device_named
from nnsched.devices.process import ProcessDevice
from nnsched.devices.ray import RayDevice
from nnsched.devices.reference import ReferenceDevice
from nnsched.devices.simulated import SimulatedDevice
from nnsched.graph.graph import Graph, Operation
from nnsched.graph.types import Kind, TensorType

__all__ = [
    "BlockingDevice",
    "BlockingStep",
    "CacheEntry",
    "Capability",
    "Costs",
    "CpuDevice",
    "Device",
    "DeviceBuffer",
    "DeviceType",
    "Faults",
    "FeatureLevel",
    "Graph",
    "Kind",
    "Operation",
    "Performance",
    "PrepareOptions",
    "PreparedStep",
    "ProcessDevice",
    "RayDevice",
    "ReferenceDevice",
    "Request",
    "SimulatedDevice",
    "Slot",
    "TensorType",
    "When",
    "device_named",
]
