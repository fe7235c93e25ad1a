"""nnsched run"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from nnsched.cli import feeding, options, terminal
from nnsched.cli.files import read_labels, write_outputs
from nnsched.cli.pictures import normalization_from
from nnsched.core.errors import BadDataError
from nnsched.graph.types import Array
from nnsched.runtime.io.tensors import TensorInfo

_FEW = 16
"""So many values, or rows of scores, are printed in full."""


def run(
    model: options.ModelArgument,
    inputs: options.InputsArgument = None,
    mean: options.MeanOption = None,
    std: options.StdOption = None,
    labels: Annotated[Path | None, typer.Option(metavar="FILE", help="Class names, one a line.")] = None,
    top: Annotated[int, typer.Option(min=1, help="How many classes to show.")] = 5,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the outputs, as .npz or .npy.")
    ] = None,
    devices: options.DevicesOption = None,
    placement: options.PlacementOption = options.Placement.COST,
    goal: options.GoalOption = options.Goal.FAST_SINGLE_ANSWER,
    calibrate: options.CalibrateOption = False,
    threads: options.ThreadsOption = None,
    shapes: options.ShapesOption = None,
    signature: options.SignatureOption = None,
    trace_file: options.TraceOption = None,
) -> None:
    """Run a model once, and show or save its outputs."""
    normalization, names = normalization_from(mean, std), read_labels(labels) if labels else []
    with options.set_up(
        model, devices, placement, goal, calibrate, threads=threads, signature=signature, shapes=shapes
    ) as setup:
        setup, arrays = feeding.from_files(setup, inputs or [], normalization)
        net = setup.compile()
        with options.tracing(trace_file, setup.runtime.devices) as trace, terminal.working("Running"):
            results = net.run_sync(*arrays, trace=trace)
    if output is not None:
        write_outputs(output, results)
    _show(net.outputs, results, names, top)


def _show(infos: Sequence[TensorInfo], results: Sequence[Array], names: Sequence[str], top: int) -> None:
    """Labels go with scores that are as many, or else with the first output that holds class numbers."""
    counts = [_classes(info, array) for info, array in zip(infos, results, strict=True)]
    reals = [info.dequantize(a) if info.is_quantized else a for info, a in zip(infos, results, strict=True)]
    numbered = None
    if names and len(names) not in counts:
        could = (at for at, info in enumerate(infos) if _are_classes(info, reals[at], len(names)))
        if (numbered := next(could, None)) is None:
            shapes = ", ".join(str(list(array.shape)) for array in results)
            raise BadDataError(f"there are {len(names)} labels, which fit none of the outputs: {shapes}")
    for at, (info, values, count) in enumerate(zip(infos, reals, counts, strict=True)):
        terminal.say(f"{info.name}: {info.type.with_shape(values.shape)}", style="bold")
        if at == numbered:
            terminal.say(", ".join(f"{int(n)} {names[int(n)]}" for n in values.flat), indent=1)
        elif count and (count == len(names) or len(results) == 1):
            _show_classes(values.reshape(-1, count), names, top)
        else:
            terminal.say(_summary(values), indent=1)


def _are_classes(info: TensorInfo, values: Array, count: int) -> bool:
    is_list = not info.is_quantized and 0 < values.size == max(values.shape, default=1)
    return is_list and bool(np.isin(values, np.arange(count)).all())


def _classes(info: TensorInfo, array: Array) -> int:
    """How many, if the output looks like rows of scores; otherwise 0."""
    is_real = info.is_quantized or array.dtype.kind == "f"
    is_rows = array.ndim and set(array.shape[1:-1]) <= {1} and 0 < array.size <= _FEW * array.shape[-1]
    return array.shape[-1] if is_real and is_rows and array.shape[-1] > 1 else 0


def _show_classes(rows: Array, names: Sequence[str], top: int) -> None:
    for scores in rows:
        best = np.argsort(-scores, kind="stable")[:top]
        terminal.table(
            ["class", "score", *(["label"] if names else [])],
            ([index, f"{scores[index]:.4g}", *names[index : index + 1]] for index in best),
        )


def _summary(values: Array) -> str:
    if values.size <= _FEW:
        return " ".join(
            f"{value:.4g}" if isinstance(value, float) else str(value) for value in values.ravel().tolist()
        )
    with np.errstate(all="ignore"):
        return (
            f"least {values.min():.4g}, mean {values.mean(dtype=np.float64):.4g}, greatest {values.max():.4g}"
        )
