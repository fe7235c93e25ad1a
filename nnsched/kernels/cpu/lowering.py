"""From a graph whose shapes are all known to a command buffer of native commands."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nnsched.core.errors import BadDataError
from nnsched.graph.graph import Graph, Tensor
from nnsched.graph.types import Array, Shape
from nnsched.kernels.cpu.assembler import Assembler, Label
from nnsched.kernels.cpu.commands import FIRST_ARGUMENT, LOOP_TIMEOUT, CommandBuffer
from nnsched.kernels.cpu.context import Context
from nnsched.kernels.cpu.layers.bands import emit_chain
from nnsched.kernels.cpu.layers.chains import Planner
from nnsched.kernels.cpu.native.loops import Timer, check_timer, start_timer
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.cpu.rules import (
    detection,
    elementwise,
    fourier,
    generation,
    gru,
    indexing,
    lstm,
    matmul,
    movement,
    resampling,
    resize,
    rounding,
    scanning,
    scattering,
    searching,
    statistics,
    transformer,
    warping,
)
from nnsched.kernels.cpu.strided import copy_bytes
from nnsched.kernels.lowering import layer
from nnsched.kernels.lowering.aliasing import joined_axis
from nnsched.kernels.lowering.decompositions import DECOMPOSITIONS, decomposed
from nnsched.kernels.lowering.epilogues import Item, with_epilogues
from nnsched.kernels.lowering.sites import Site, is_workable, site_of
from nnsched.kernels.simd.records import BUFFER_SHIFT, Address
from nnsched.model.optimize.fusion import fused
from nnsched.model.optimize.passes import recognized
from nnsched.ops.families.control import loop_timed_out
from nnsched.ops.families.joining import needs_requantization
from nnsched.ops.inference import specialised
from nnsched.ops.registry import signatures


def native_kinds() -> frozenset[str]:
    """The operations that have kernels, at least in their usual forms, or that the shapes alone decide."""
    folded = (name for name, signature in signatures().items() if signature.reads_only_shapes)
    return frozenset((*RULES, *DECOMPOSITIONS, *layer.KINDS, *folded))


def prepared(graph: Graph, shapes: Sequence[Shape], values: Mapping[int, Array | None]) -> Graph:
    """The graph for these shapes, in the operations that kernels prefer."""
    return _restated(recognized(specialised(graph, shapes, values)))


def _restated(graph: Graph) -> Graph:
    return fused(decomposed(graph).pruned())[0]


def is_native(site: Site) -> bool:
    if not is_workable(site.call):
        return False
    rule = RULES.get(site.operation.kind)
    return layer.is_layer(site) or (rule is not None and rule.accepts(site))


def lower(graph: Graph, context: Context) -> CommandBuffer:
    """All of the graph's operations must be native."""
    count = len(graph.inputs) + len(graph.outputs)
    assembler = Assembler(context, count)
    arguments = [FIRST_ARGUMENT + at << BUFFER_SHIFT for at in range(count)]
    _emit_graph(assembler, graph, arguments[: len(graph.inputs)], arguments[len(graph.inputs) :])
    return assembler.finish(graph.types(graph.inputs), graph.types(graph.outputs))


def _emit_graph(
    assembler: Assembler, graph: Graph, inputs: Sequence[Address], outputs: Sequence[Address]
) -> None:
    written = {index for operation in graph.operations for index in operation.outputs}
    given = {
        index: address for index, address in zip(graph.outputs, outputs, strict=True) if index in written
    }
    places = Places(assembler, graph, {**dict(zip(graph.inputs, inputs, strict=True)), **given})
    items = with_epilogues([site_of(graph, operation) for operation in graph.operations], places.uses)
    _open_windows(places, items)
    planner = Planner(assembler.context.constants, assembler.threads)
    for item in items:
        if isinstance(item, Site):
            RULES[item.operation.kind].emit(places, item)
        else:
            for chain in planner.chains(item):
                emit_chain(places, chain)
    for index, address in zip(graph.outputs, outputs, strict=True):
        copy_bytes(assembler, address, places[index], graph.tensors[index].type.nbytes)


def _open_windows(places: Places, items: Sequence[Item]) -> None:
    """Lets layers write straight into the tensors that join their outputs along the channels."""
    last_layers = {item[-1].target: item[-1] for item in items if isinstance(item, list)}
    for site in items:
        if not isinstance(site, Site) or site.operation.kind != "CONCATENATION":
            continue
        if joined_axis(site.call) == len(site.call.shape()) - 1:
            first = 0
            for position, index in enumerate(site.operation.reads):
                channels, writer = site.call.shape(position)[-1], last_layers.get(index)
                private = writer and writer.outputs == channels and places.uses[index] == 1
                if private and not needs_requantization(site.call, position):
                    places.windows[index] = site.result, first
                first += channels


def _inner(site: Site, name: str, operands: Sequence[int | None], fixed: int) -> Graph:
    """A subgraph for the operands that it is given. From position `fixed` on, constants stay constants."""
    graph: Graph = site.call[name]
    outer = [site.graph.tensors[index] for index in operands if index is not None]
    pairs = zip(graph.inputs[fixed:], outer[fixed:], strict=True)
    known = {index: tensor.value for index, tensor in pairs if tensor.value is not None}
    graph = specialised(graph, [tensor.type.shape for tensor in outer], known)
    tensors = tuple(
        Tensor(each.type, each.name, known.get(at, each.value)) for at, each in enumerate(graph.tensors)
    )
    return _restated(replace(graph, tensors=tensors))


def _subgraphs(site: Site) -> tuple[Graph, Graph]:
    operands = site.operation.inputs
    if site.operation.kind == "IF":
        return _inner(site, "then_branch", operands[1:], 0), _inner(site, "else_branch", operands[1:], 0)
    carried = len(site.call["body"].outputs)
    return _inner(site, "condition", operands, carried), _inner(site, "body", operands, carried)


def _has_native_subgraphs(site: Site) -> bool:
    try:
        first, second = _subgraphs(site)
    except BadDataError:  # That is an error only if the subgraph runs.
        return False
    is_loop = site.operation.kind == "WHILE"
    expected = site.call.inputs if is_loop else site.call.outputs
    for graph in (second,) if is_loop else (first, second):
        if any(
            not wanted or type_.shape != wanted.shape
            for type_, wanted in zip(graph.types(graph.outputs), expected, strict=False)
        ):
            return False
    decides = not is_loop or all(type_.is_static and type_.size == 1 for type_ in first.types(first.outputs))
    return decides and all(
        is_native(site_of(graph, each)) for graph in (first, second) for each in graph.operations
    )


def _emit_if(places: Places, site: Site) -> None:
    assembler, (then_branch, else_branch) = places.assembler, _subgraphs(site)
    condition, *inputs = (places[index] for index in site.operation.reads)
    outputs, otherwise, end = [places[index] for index in site.operation.outputs], Label(), Label()
    assembler.jump(otherwise, unless=condition)
    _emit_graph(assembler, then_branch, inputs, outputs)
    assembler.jump(end)
    assembler.place(otherwise)
    _emit_graph(assembler, else_branch, inputs, outputs)
    assembler.place(end)


def _emit_while(places: Places, site: Site) -> None:
    assembler, (condition, body), results = places.assembler, _subgraphs(site), site.operation.outputs
    values, sizes = (
        [places[index] for index in site.operation.reads],
        [type_.nbytes for type_ in body.types(body.outputs)],
    )
    for at, size in enumerate(sizes):
        initial, values[at] = values[at], places[results[at]] if at < len(results) else assembler.buffer(size)
        copy_bytes(assembler, values[at], initial, size)
    # The body reads the old values while it writes the new, so these need a place of their own.
    following = [
        values[at] if body.outputs[at] == body.inputs[at] else assembler.buffer(size)
        for at, size in enumerate(sizes)
    ]
    timer, proceed, end = Timer(LOOP_TIMEOUT, assembler.buffer(8)), assembler.buffer(1), Label()
    assembler.command([[start_timer(timer)]], 0)
    head = assembler.place(Label())
    _emit_graph(assembler, condition, values, [proceed])
    assembler.command([[assembler.fallible(check_timer(timer), loop_timed_out)]], 0)
    assembler.jump(end, unless=proceed)
    _emit_graph(assembler, body, values, following)
    for to, source, size in zip(values, following, sizes, strict=False):
        copy_bytes(assembler, to, source, size)
    assembler.jump(head)
    assembler.place(end)


_FAMILIES = (
    *(detection, elementwise, gru, indexing, lstm, matmul, movement),
    *(resize, rounding, scanning, searching, statistics, transformer),
    *(fourier, generation, resampling, scattering, warping),
)
RULES: dict[str, Rule] = {
    **{kind: rule for family in _FAMILIES for kind, rule in family.RULES.items()},
    "IF": Rule(_emit_if, _has_native_subgraphs),
    "WHILE": Rule(_emit_while, _has_native_subgraphs),
}
