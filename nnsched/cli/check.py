"""nnsched check"""

from typing import Annotated

import typer

from nnsched.cli import options, terminal
from nnsched.devices import device_named
from nnsched.testing import check_device


def check(
    device: Annotated[str, typer.Argument(help=options.DEVICE_HELP)],
    graphs: Annotated[int, typer.Option(min=1, help="How many random graphs to try.")] = 100,
    seed: Annotated[int, typer.Option(min=0, help="That of the first graph.")] = 0,
) -> None:
    """Check that a device agrees with the reference on random graphs."""
    chosen = device_named(device)
    with terminal.counting(f"Checking {chosen.name}", range(seed, seed + graphs)) as seeds:
        agreement = check_device(chosen, seeds)
    checked, declined = agreement.checked, agreement.declined
    terminal.table(
        ["operation", "right", "declined"],
        ([kind, checked.get(kind, 0), declined.get(kind, 0)] for kind in sorted({*checked, *declined})),
    )
    terminal.heading(
        f"{options.label(chosen)} agrees with the reference on the {sum(checked.values())} operations "
        f"that it took, and declined {sum(declined.values())}."
    )
