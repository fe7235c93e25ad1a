"""nnsched explain"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from nnsched.cli import feeding, options, page, plan_text, terminal
from nnsched.cli.files import write_text
from nnsched.cli.pictures import normalization_from
from nnsched.cli.report import Json, measured_report, operations_of, predicted_report
from nnsched.cli.wording import Wording, counted
from nnsched.core.errors import require


def explain(
    model: options.ModelArgument,
    inputs: options.InputsArgument = None,
    mean: options.MeanOption = None,
    std: options.StdOption = None,
    devices: options.DevicesOption = None,
    placement: options.PlacementOption = options.Placement.COST,
    goal: options.GoalOption = options.Goal.FAST_SINGLE_ANSWER,
    calibrate: options.CalibrateOption = False,
    threads: options.ThreadsOption = None,
    shapes: options.ShapesOption = None,
    signature: options.SignatureOption = None,
    measure: Annotated[
        bool, typer.Option("--measure", help="Compile it and time each step, on the inputs or random ones.")
    ] = False,
    required: Annotated[
        list[str] | None,
        typer.Option(
            "--require-device", metavar="NAME", help="Fail if any operation is elsewhere. Repeat for several."
        ),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a page with the graph and a timeline.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole plan as JSON.")] = False,
) -> None:
    """Show how a model is split over devices, and why."""
    normalization = normalization_from(mean, std)
    require(measure or not (inputs or normalization), "inputs are used only with --measure")
    with options.set_up(
        model, devices, placement, goal, calibrate, threads=threads, signature=signature, shapes=shapes
    ) as setup:
        names = [device.name for device in setup.runtime.devices]
        for name in required or ():
            require(name in names, f"--require-device {name}: the devices are {', '.join(names)}")
        if measure:
            report = measured_report(*feeding.from_files_or_random(setup, inputs, normalization))
        else:
            feeding.note_open_extents(setup)
            report = predicted_report(setup)
    if html is not None:
        write_text(html, page.render(report))
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        plan_text.show_plan(report)
    if required:
        _require_devices(report, required)


def _require_devices(report: Json, names: Sequence[str]) -> None:
    """An IF or WHILE that the runtime interprets is on no device, so it counts as elsewhere."""
    strays = [each for each in operations_of(report) if each["device"] not in names]
    if not strays:
        return
    count = counted(len({(each["scope"], each["index"]) for each in strays}), "operation")
    terminal.note(f"error: {report['model']} has {count} not on {' or '.join(names)}")
    for where, reasons in Wording(report).reasons(strays):
        terminal.note(f"  {where}")
        for reason in reasons:
            terminal.note(f"    {reason}")
    raise typer.Exit(1)
