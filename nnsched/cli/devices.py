"""nnsched devices"""

from typing import Annotated

import typer

from nnsched.cli import options, terminal
from nnsched.devices import Device, Kind, SimulatedDevice
from nnsched.memory.preference import device_preference


def devices(
    names: Annotated[list[str] | None, typer.Argument(help=options.DEVICE_HELP)] = None,
) -> None:
    """List the devices that can be chosen, or describe those named."""
    from nnsched.devices.profile import stock_profiles  # pydantic is slow to import.

    listed = [options.device_from(name) for name in names or ["cpu", "reference", *stock_profiles()]]
    terminal.table(["device", "type", "level", "prefers", "time", "power", "launch"], map(_row, listed))
    terminal.say()
    terminal.say("Time and power are what a device claims for float32, relative to the CPU.")
    if any(map(options.is_simulated, listed)):
        terminal.say("The figures of simulated devices are illustrations, not measurements.")


def _row(device: Device) -> list[object]:
    reported = device.profile.preference if isinstance(device, SimulatedDevice) else None
    preference, claim = (
        device_preference(device.feature_level, reported),
        device.costs.by_kind.get(Kind.FLOAT32),
    )
    return [
        options.label(device),
        device.type.name.lower(),
        int(device.feature_level),
        (preference.alignment, preference.padding),
        *((f"{claim.time:g}", f"{claim.power:g}") if claim else ("", "")),
        terminal.duration(device.costs.launch_seconds),
    ]
