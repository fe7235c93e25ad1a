"""The extents that a file leaves open, and the shapes that a model is readied for."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from onnx import TypeProto

from nnsched.core.errors import BadDataError
from nnsched.graph.graph import Graph
from nnsched.graph.types import Shape
from nnsched.ops.inference import with_shapes

Symbols = Sequence[Sequence[str]]
"""For each input, the name of each axis."""

_LARGE, _LARGE_SIDE = 32, 256
"""The second is for a symbol on axis 2 or later, such as an image's height, which strides shrink."""
_MAX_VARIED = 4


def symbols_of(type_: TypeProto) -> list[str]:
    """Inputs tend to have the same things on the same axes, so one without a name goes by its position."""
    return [dim.dim_param or str(axis) for axis, dim in enumerate(type_.tensor_type.shape.dim)]


def with_trial_shapes(graph: Graph, symbols: Symbols) -> Graph:
    """With likely shapes. As in a .tflite file, 1 is stored for an open extent, if the model takes that."""
    shapes = [type_.shape for type_ in graph.types(graph.inputs)]
    axes = [list(zip(shape or (), names, strict=True)) for shape, names in zip(shapes, symbols, strict=True)]
    open_ = list(dict.fromkeys(name for each in axes for extent, name in each if extent is None))
    sides = {name for each in axes for _, name in each[2:]}

    def filled(large: Collection[str]) -> Iterator[Shape]:
        sizes = {name: _LARGE_SIDE if name in sides else _LARGE for name in large}
        for shape, each in zip(shapes, axes, strict=True):
            yield shape and tuple(sizes.get(name, 1) if extent is None else extent for extent, name in each)

    choices = [open_, *([name] for name in open_[:_MAX_VARIED]), []] if open_ else []
    accepted = {}
    for trial in dict.fromkeys(tuple(filled(large)) for large in choices):
        with suppress(BadDataError):
            accepted[trial] = with_shapes(graph, trial)
    return replace(accepted.get(tuple(filled(())), graph), likely_shapes=tuple(accepted))
