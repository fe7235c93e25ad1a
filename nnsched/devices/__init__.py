"""The device interface, and the devices that ship with nnsched."""

from nnsched.devices.cpu import CpuDevice
from nnsched.devices.reference import ReferenceDevice

__all__ = ["CpuDevice", "ReferenceDevice"]
