"""From a graph whose shapes are all known to a listing of launches, and the reasons when there is none."""

from dataclasses import replace

from nnsched.core.errors import Error
from nnsched.graph.graph import Graph
from nnsched.kernels.cuda.assembler import Assembler, Listing
from nnsched.kernels.cuda.rules import elementwise, movement, products, statistics, transformer, windows
from nnsched.kernels.lowering import decompositions, layer
from nnsched.kernels.lowering.constants import Constants
from nnsched.kernels.lowering.decompositions.decomposer import Decomposer
from nnsched.kernels.lowering.decompositions.transformer import DECOMPOSITIONS as UNFUSED
from nnsched.kernels.lowering.epilogues import with_epilogues
from nnsched.kernels.lowering.sites import Site, is_workable, site_of
from nnsched.memory.blocks import Strategy
from nnsched.model.optimize.fusion import fused
from nnsched.ops.calls import is_concrete
from nnsched.ops.inference import specialised
from nnsched.ops.registry import signature_of

MAX_BYTES = 1 << 30
"""Of one tensor. Kernels count in 32 bits, which a GPU does twice as fast."""

_FAMILIES = elementwise, movement, products, statistics, transformer, windows
_RULES = {kind: rule for family in _FAMILIES for kind, rule in family.RULES.items()}
_DECOMPOSITIONS = {
    **{kind: each for kind, each in decompositions.DECOMPOSITIONS.items() if kind not in transformer.RULES},
    **UNFUSED,
}
_KINDS = {*_RULES, *_DECOMPOSITIONS, *layer.KINDS}


def objections(graph: Graph) -> list[str | None]:
    """For each operation, why it cannot be lowered for the graph's stored shapes."""
    known = specialised(graph, [type_.shape for type_ in graph.types(graph.inputs)], {})
    decomposer, reasons = Decomposer(known, _DECOMPOSITIONS), {}
    restated = replace(known, tensors=decomposer.tensors)  # type: ignore[arg-type]
    for operation in known.operations:
        decomposer.operations.clear()
        decomposer.keep(operation)
        parts = (_objection(site_of(restated, each)) for each in decomposer.operations)
        reasons[operation.outputs] = next(filter(None, parts), None)
    return [reasons.get(operation.outputs) for operation in graph.operations]  # The shapes decide the rest.


def _objection(site: Site) -> str | None:
    kind, call = site.operation.kind, site.call
    if kind not in _KINDS:
        return f"there is no GPU kernel for {kind}"
    if not is_concrete(call) or not all(type_.is_static for type_ in call.outputs):
        return "its shapes are not known before the run, so its launches cannot be captured"
    if not is_workable(call):
        return "one of its tensors is empty or of float64"
    if any(type_ and type_.nbytes > MAX_BYTES for type_ in (*call.inputs, *call.outputs)):
        return f"one of its tensors has more than {MAX_BYTES >> 30} GiB"
    if layer.is_layer(site):
        return None
    return _RULES[kind].objection(site) if kind in _RULES else f"the GPU's kernels lack this form of {kind}"


def deciding_inputs(graph: Graph) -> list[int]:
    """The positions of the inputs whose values, and not just their shapes, decide the launches."""
    needed: set[int] = set()
    for operation in reversed(graph.operations):
        needed.update(operation.parameters)
        on_host = operation.kind not in _KINDS or not needed.isdisjoint(operation.outputs)
        if on_host and not signature_of(operation.kind).reads_only_shapes:
            needed.update(operation.reads)
    return [at for at, index in enumerate(graph.inputs) if index in needed]


def lower(graph: Graph, constants: Constants, multiprocessors: int, packing: Strategy) -> Listing:
    """Of a graph that is specialised. Raises if these shapes are beyond the kernels."""
    graph = fused(_decomposed(graph).pruned())[0]
    sites = [site_of(graph, operation) for operation in graph.operations]
    for site in sites:
        if reason := _objection(site):
            raise Error(f"{site.operation.origin}: {reason}")
    assembler = Assembler(graph, constants, multiprocessors)
    for item in with_epilogues(sites, graph.uses()):
        if isinstance(item, Site):
            _RULES[item.operation.kind].emit(assembler, item)
        else:
            for each in item:
                (windows.emit_depthwise if windows.is_depthwise(each) else products.emit_layer)(
                    assembler, each
                )
    return assembler.finish(packing)


def _decomposed(graph: Graph) -> Graph:
    decomposer = Decomposer(graph, _DECOMPOSITIONS)
    for operation in graph.operations:
        decomposer.keep(operation)
    return replace(graph, tensors=tuple(decomposer.tensors), operations=tuple(decomposer.operations))
