"""The extents that a file leaves open, and the shapes that a model is readied for."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from onnx import TypeProto

from nnsched.core.errors import BadDataError
from nnsched.graph.graph import Graph
from nnsched.graph.sizes import Algebra, Op, evaluate
from nnsched.graph.types import Shape
from nnsched.ops.inference import with_shapes
from nnsched.ops.tracing import Tracer

Symbols = Sequence[Sequence[str]]
"""For each input, the name of each axis."""

_TRIAL_SIZES = (2, 1), (48, 8), (320, 32)
"""By axis: the size of the first symbol on it, and the step to that of the next. Axis 0 tends to be a batch,
and from axis 2 on there are an image's sides, which strides shrink."""
_SHORT_SIDES = 48, 32, 64, 224
_MAX_VARIED = _LAST_COMPARISONS = 4


def symbols_of(type_: TypeProto) -> list[str]:
    """Inputs tend to have the same things on the same axes, so one without a name goes by its position."""
    return [dim.dim_param or str(axis) for axis, dim in enumerate(type_.tensor_type.shape.dim)]


def with_trial_shapes(graph: Graph, symbols: Symbols) -> Graph:
    """With likely shapes. As in a .tflite file, 1 is stored for an open extent, if the model takes that.

    The first likely shape is the most general that the model takes. Its sizes differ where they may, since
    a device that gets ready for it cannot tell whether two that are equal always will be.
    """
    shapes = [type_.shape for type_ in graph.types(graph.inputs)]
    axes = [list(zip(shape or (), names, strict=True)) for shape, names in zip(shapes, symbols, strict=True)]
    places: dict[str, int] = {}
    for each in axes:
        places |= {
            name: max(min(at, 2), places.get(name, 0)) for at, (n, name) in enumerate(each) if n is None
        }
    if not places:
        return graph

    required: dict[str, int] = {}

    def sample(sizes: Mapping[str, int]) -> list[Shape]:
        return [
            shape and tuple(_size_of(name, {**sizes, **required}) if n is None else n for n, name in each)
            for shape, each in zip(shapes, axes, strict=True)
        ]

    def shaped(sizes: Mapping[str, int]) -> Graph | None:
        with suppress(BadDataError):
            return with_shapes(graph, sample(sizes))
        return None

    while (general := next(filter(None, map(shaped, _trials(places))), None)) is None:
        if len(required) == _MAX_VARIED or not (
            found := _required_size(graph, next(_trials(places)), sample)
        ):
            break
        required |= found
    least = shaped({})
    likely = [tuple(type_.shape for type_ in each.types(graph.inputs)) for each in (general, least) if each]
    if general and any(each.kind == "IF" and each.inputs[0] in graph.inputs for each in graph.operations):
        # The arm that a merged decoder has for its prompt may take only an empty past.
        sizes = {name: 0 if name.startswith("past") else n for name, n in next(_trials(places)).items()}
        likely.append(tuple(map(_without_past, graph.inputs, itertools.repeat(graph), sample(sizes))))
    return replace(least or graph, likely_shapes=tuple(dict.fromkeys(likely)))


def _without_past(index: int, graph: Graph, shape: Shape) -> Shape:
    """A cross-attention cache starts empty too, though it shares its symbol with the encoder's states."""
    tensor = graph.tensors[index]
    is_cache = tensor.name.startswith("past") and (tensor.type.shape or ())[2:3] == (None,)
    return (*shape[:2], 0, *shape[3:]) if shape and is_cache else shape


def _required_size(
    graph: Graph, sizes: Mapping[str, int], sample: Callable[[Mapping[str, int]], Sequence[Shape]]
) -> dict[str, int]:
    """Solves the equation that these sizes fail, for a file that names an extent which its weights fix."""
    tracer = Tracer(algebra := Algebra())
    symbols = {name: algebra.symbol(size) for name, size in sizes.items()}
    with suppress(BadDataError):
        tracer.known_types(graph, tracer.inputs(graph, sample(symbols), {}))
    for atom in reversed(algebra.atoms[-_LAST_COMPARISONS:]):
        if atom.op is Op.EQUAL and not atom.hint and len(atom.symbols) == 1:
            (number,) = atom.symbols
            at_zero, at_one = (evaluate(atom.operands[0], {number: n}) for n in (0, 1))
            if at_zero != at_one and (root := at_zero // (at_zero - at_one)) > 1:
                return {list(symbols)[number]: root}
    return {}


def _size_of(name: str, sizes: Mapping[str, int]) -> int:
    """Exporters name a mask's length by the sum that it is. What is not given is 1."""
    terms = [term.strip() for term in name.split("+")]
    if all(term in sizes or term.isdecimal() for term in terms) and len(terms) > 1:
        return sum(sizes[term] if term in sizes else int(term[:6]) for term in terms)
    return sizes.get(name, 1)


def _trials(places: Mapping[str, int]) -> Iterator[Mapping[str, int]]:
    """Sizes for the symbols, from the most general to the least. `places` has the last axis of each."""
    counters = [itertools.count(*each) for each in _TRIAL_SIZES]
    distinct = {name: next(counters[axis]) for name, axis in places.items()}
    by_axis = {name: _TRIAL_SIZES[axis][0] for name, axis in places.items()}
    sides = [name for name, axis in places.items() if axis == 2]
    choices = [distinct, by_axis, dict.fromkeys(places, _TRIAL_SIZES[1][0])]
    choices += [{name: n for name, n in each.items() if places[name]} for each in (distinct, by_axis)]
    choices += [{**distinct, sides[0]: n} for n in _SHORT_SIDES if sides]
    choices += [{name: distinct[name]} for name in list(places)[:_MAX_VARIED]]
    return map(dict, dict.fromkeys(tuple(each.items()) for each in choices))
