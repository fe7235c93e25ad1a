"""Makes a launcher of a model or its file. It blocks, so it runs as a background job."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from nnsched.core.errors import as_error, concerning, require
from nnsched.graph.graph import Graph
from nnsched.model.load import load
from nnsched.model.model import Model
from nnsched.ops.inference import with_shapes
from nnsched.runtime.arguments import compile_shapes
from nnsched.runtime.compilation import CompileOptions, compile_graph
from nnsched.runtime.dispatcher import Spares
from nnsched.runtime.independence import row_shapes
from nnsched.runtime.launcher import Launcher
from nnsched.runtime.lifetime import Lifetime
from nnsched.runtime.rehearsal import rehearse
from nnsched.runtime.threads import Job

Source = Model | str | os.PathLike[str] | bytes
InputShapes = Sequence[Sequence[int]] | Mapping[str, Sequence[int]]


def shaped(source: Source, shapes: InputShapes | None) -> tuple[Model, Graph]:
    """The model, and its graph for these input shapes."""
    known = isinstance(source, Model | str | os.PathLike | bytes | bytearray | memoryview)
    require(known, f"expected a model from load() or build(), a path or bytes, not {type(source).__name__}")
    model = source if isinstance(source, Model) else load(source)
    with concerning(model.name):
        graph = model.graph if shapes is None else with_shapes(model.graph, compile_shapes(model, shapes))
    return model, graph


def assemble(
    source: Source,
    shapes: InputShapes | None,
    max_batch: int,
    options: CompileOptions,
    spares: Spares,
    lifetime: Lifetime,
    job: Job[Any],
) -> Launcher:
    model, graph = shaped(source, shapes)
    unmergeable = f"{model.name} cannot be compiled with max_batch"
    with concerning(unmergeable):
        rows = row_shapes(model, graph) if max_batch > 1 else ()
    with concerning(model.name):
        plan, prepared = compile_graph(model.name, graph, options, job)
    lifetime.adopt(launcher := Launcher(model, plan, prepared, spares, lifetime.services, max_batch))
    try:
        if launcher.batcher:
            rehearse(launcher.batcher, rows, job)
    except Exception as failure:
        discard(launcher)
        raise as_error(failure).within(unmergeable) from failure.__cause__
    return launcher


def discard(launcher: Launcher) -> None:
    launcher.admission.close()
