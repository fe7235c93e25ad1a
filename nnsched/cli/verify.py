"""nnsched verify"""

from typing import Annotated

import typer

from nnsched.cli import options, terminal
from nnsched.cli.files import random_inputs, read_inputs
from nnsched.core.errors import Error, require
from nnsched.memory.preference import MINIMUM
from nnsched.runtime.arguments import names_of
from nnsched.runtime.tensors import Named, TensorInfo
from nnsched.testing import check_model


def verify(
    model: options.ModelArgument,
    inputs: options.InputsArgument = None,
    devices: options.DevicesOption = None,
    seed: Annotated[int, typer.Option(min=0, help="For random inputs, if none are given.")] = 0,
    threads: options.ThreadsOption = None,
    shapes: options.ShapesOption = None,
    signature: options.SignatureOption = None,
) -> None:
    """Name the first operation where a device departs from the reference."""
    with options.set_up(model, devices, threads=threads, signature=signature, shapes=shapes) as setup:
        graph, names = setup.graph(), names_of(setup.model)[0]
        types = zip(names, graph.types(graph.inputs), strict=False)
        infos = Named([TensorInfo(name, type_, MINIMUM) for name, type_ in types], names)
        arrays = read_inputs(inputs, infos) if inputs else random_inputs(infos, seed)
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
                f"{options.label(device)} agrees with the reference on the {right} operations "
                f"that it took, and declined {declined}."
            )
        if failed:
            raise typer.Exit(1)
        require(taken or not graph.operations, "no device takes any operation, so nothing was verified")
