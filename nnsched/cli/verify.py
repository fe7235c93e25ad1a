"""nnsched verify"""

from typing import Annotated

import typer

from nnsched.cli import feeding, options, terminal
from nnsched.cli.pictures import normalization_from
from nnsched.cli.wording import counted
from nnsched.core.errors import Error, require
from nnsched.testing import check_model


def verify(
    model: options.ModelArgument,
    inputs: options.InputsArgument = None,
    mean: options.MeanOption = None,
    std: options.StdOption = None,
    devices: options.DevicesOption = None,
    seed: Annotated[int, typer.Option(min=0, help="For random inputs, if none are given.")] = 0,
    threads: options.ThreadsOption = None,
    shapes: options.ShapesOption = None,
    signature: options.SignatureOption = None,
) -> None:
    """Name the first operation where a device departs from the reference."""
    with options.set_up(model, devices, threads=threads, signature=signature, shapes=shapes) as setup:
        _, arrays = feeding.from_files_or_random(setup, inputs, normalization_from(mean, std), seed)
        taken, failed = 0, False
        for device in setup.runtime.devices:
            try:
                with terminal.working(f"Verifying {device.name}"):
                    agreement = check_model(device, setup.model, arrays)
            except Error as error:
                terminal.note(f"error: {error}")
                failed = True
                continue
            right, declined = sum(agreement.checked.values()), sum(agreement.declined.values())
            taken += right
            terminal.say(
                f"{options.label(device)} agrees with the reference on the {counted(right, 'operation')} "
                f"that it took, and declined {declined}."
            )
        if failed:
            raise typer.Exit(1)
        empty = not setup.model.graph.operations
        require(taken or empty, "no device takes any operation, so nothing was verified")
