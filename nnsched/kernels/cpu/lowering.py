"""From a graph whose shapes are all known, if only in terms of symbols, to native commands."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from nnsched.graph.graph import Graph, Operation, Tensor
from nnsched.graph.sizes import Algebra, is_fixed, less, same
from nnsched.kernels.cpu.assembler import Assembler, Label
from nnsched.kernels.cpu.commands import FIRST_ARGUMENT, LOOP_TIMEOUT
from nnsched.kernels.cpu.context import Context
from nnsched.kernels.cpu.layers.bands import emit_chain
from nnsched.kernels.cpu.layers.chains import Planner
from nnsched.kernels.cpu.linker import link
from nnsched.kernels.cpu.native.loops import Timer, check_timer, start_timer
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.cpu.rules import (
    detection,
    elementwise,
    embedding,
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
from nnsched.kernels.cpu.template import Template
from nnsched.kernels.lowering import layer
from nnsched.kernels.lowering.aliasing import joined_axis
from nnsched.kernels.lowering.decompositions import DECOMPOSITIONS, decomposed
from nnsched.kernels.lowering.decompositions.widening import or_widened
from nnsched.kernels.lowering.epilogues import Item, with_epilogues
from nnsched.kernels.lowering.in_place import patched_in_place
from nnsched.kernels.lowering.sites import Site, is_workable, site_of
from nnsched.kernels.simd.records import BUFFER_SHIFT, Address
from nnsched.model.optimize.fusion import fused
from nnsched.model.optimize.passes import recognized
from nnsched.ops.calls import is_concrete
from nnsched.ops.families.control import loop_timed_out
from nnsched.ops.families.joining import needs_requantization
from nnsched.ops.registry import signatures
from nnsched.ops.trace import SizeTensor
from nnsched.ops.tracing import has_sizes


def native_kinds() -> frozenset[str]:
    """The operations that have kernels, at least in their usual forms, or that the shapes alone decide."""
    folded = (name for name, signature in signatures().items() if signature.reads_only_shapes)
    return frozenset((*RULES, *DECOMPOSITIONS, *layer.KINDS, layer.BLOCKWISE, *folded))


def prepared(graph: Graph) -> Graph:
    """A graph whose shapes are all known, in the operations that kernels prefer."""
    attrs = [value for operation in graph.operations for value in operation.attrs.values()]
    if not has_sizes(attrs, [tensor.type for tensor in graph.tensors]) and not any(
        map(_holds_sizes, graph.tensors)
    ):
        graph = recognized(graph)  # With open shapes, that is done before tracing.
    return fused(decomposed(graph, _DECOMPOSITIONS).pruned())[0].pruned()


def _holds_sizes(tensor: Tensor) -> bool:
    return isinstance(tensor, SizeTensor)


def is_native(site: Site) -> bool:
    """An IF or a WHILE must have prepared subgraphs that are native throughout, and keep their shapes."""
    call, rule = site.call, RULES.get(site.operation.kind)
    if rule and rule.takes_empty and is_concrete(call) and rule.accepts(site):
        return True
    if not (is_workable(call) and _has_kernel(site)):
        return False
    # This leaves guards. In a run, either there is nothing to write or no tensor is empty.
    idle = 1 - _has_output(site)
    return all(less(0, type_.size + idle) for type_ in filter(None, (*call.inputs, *call.outputs)))


def _has_kernel(site: Site) -> bool:
    rule = RULES.get(site.operation.kind)
    return layer.is_layer(site) or (rule is not None and rule.accepts(site))


def _has_output(site: Site) -> int:
    return less(0, sum(type_.size for type_ in site.call.outputs))


def lower(
    graph: Graph, context: Context, algebra: Algebra, guards: Sequence[int], pause: Callable[[], None]
) -> Template:
    """All of the graph's operations must be native. Inputs that are only sizes are not arguments."""
    inputs = [index for index in graph.inputs if not _holds_sizes(graph.tensors[index])]
    assembler = Assembler(context, len(inputs) + len(graph.outputs), algebra, pause)
    arguments = [FIRST_ARGUMENT + at << BUFFER_SHIFT for at in range(len(inputs) + len(graph.outputs))]
    main = replace(graph, inputs=tuple(inputs))
    _emit_graph(assembler, main, arguments[: len(inputs)], arguments[len(inputs) :], is_main=True)
    guards = [*guards, *assembler.listing.guards, *algebra.take_guards()]
    return link(assembler.listing, context, graph.types(inputs), graph.types(graph.outputs), guards, pause)


def _emit_graph(
    assembler: Assembler,
    graph: Graph,
    inputs: Sequence[Address],
    outputs: Sequence[Address],
    *,
    is_main: bool = False,
) -> None:
    written = {index for operation in graph.operations for index in operation.outputs}
    given = {
        index: address for index, address in zip(graph.outputs, outputs, strict=True) if index in written
    }
    places = Places(assembler, graph, {**dict(zip(graph.inputs, inputs, strict=True)), **given})
    if is_main:
        assembler.listing.guards += places.allow_in_place()
    sites = [site_of(graph, operation) for operation in graph.operations]
    items = with_epilogues(sites, places.uses, rich=True)
    places.layers = [each for item in items if isinstance(item, list) for each in item]
    _open_windows(places, items)
    planner = Planner(assembler.context.constants, assembler.threads)
    for item in items:
        assembler.pause()
        if not isinstance(item, Site):
            for chain in planner.chains(item):
                with _timed(places, [each for engine in chain.engines for each in engine.layer.operations]):
                    emit_chain(places, chain)
        elif item.operation.subgraphs:
            RULES[item.operation.kind].emit(places, item)
        elif not same(condition := _has_output(item), 0):
            with _timed(places, [item.operation]), assembler.only_if(condition):
                RULES[item.operation.kind].emit(places, item)
    for index, address in zip(graph.outputs, outputs, strict=True):
        copy_bytes(assembler, address, places[index], graph.tensors[index].type.nbytes)


@contextmanager
def _timed(places: Places, operations: Sequence[Operation]) -> Iterator[None]:
    """If there is a profile, the commands that are added inside become a section of it."""
    assembler, profile = places.assembler, places.assembler.context.profile
    first, last = profile.laps(places.graph, operations) if profile else ((), ())
    assembler.command([first], 0)
    yield
    assembler.command([last], 0)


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
                private = writer and same(writer.outputs, channels) and places.uses[index] == 1
                if (
                    private
                    and is_fixed(site.call.output.extents[-1])
                    and not needs_requantization(site.call, position)
                ):
                    places.windows[index] = site.result, first
                first += channels


def _emit_if(places: Places, site: Site) -> None:
    assembler, (condition, *inputs) = places.assembler, (places[index] for index in site.operation.reads)
    outputs, otherwise, end = [places[index] for index in site.operation.outputs], Label(), Label()
    assembler.jump(otherwise, unless=condition)
    _emit_graph(assembler, site.call["then_branch"], inputs, outputs)
    assembler.jump(end)
    assembler.place(otherwise)
    _emit_graph(assembler, site.call["else_branch"], inputs, outputs)
    assembler.place(end)


def _emit_while(places: Places, site: Site) -> None:
    """It has an output for each tensor that it carries."""
    assembler, condition, body = places.assembler, site.call["condition"], site.call["body"]
    values, sizes = (
        [places[index] for index in site.operation.reads],
        [each.nbytes for each in site.call.outputs],
    )
    for at, index in enumerate(site.operation.outputs):
        initial, values[at] = values[at], places[index]
        copy_bytes(assembler, values[at], initial, sizes[at])
    # The body reads the old values while it writes the new, so these need a place of their own.
    shared = {at for at in range(len(sizes)) if body.outputs[at] == body.inputs[at]} | patched_in_place(body)
    following = [values[at] if at in shared else assembler.buffer(size) for at, size in enumerate(sizes)]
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
    *(embedding, fourier, generation, resampling, scattering, warping),
)
RULES: dict[str, Rule] = {
    **{kind: rule for family in _FAMILIES for kind, rule in family.RULES.items()},
    "IF": Rule(_emit_if, takes_empty=True),
    "WHILE": Rule(_emit_while, takes_empty=True),
}
_DECOMPOSITIONS = {kind: or_widened(DECOMPOSITIONS.get(kind), _has_kernel) for kind in native_kinds()}
