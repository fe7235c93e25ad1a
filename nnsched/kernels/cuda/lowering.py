"""From a graph whose shapes are all known to a listing of launches, and the reasons when there is none."""

from collections import Counter
from dataclasses import replace

from nnsched.core.errors import Error
from nnsched.graph.graph import Graph
from nnsched.kernels.cpu import rewrites
from nnsched.kernels.cpu.constants import Constants
from nnsched.kernels.cpu.layers import layer
from nnsched.kernels.cpu.layers.fusion import fused
from nnsched.kernels.cpu.places import Site, is_workable, site_of
from nnsched.kernels.cpu.rewrites.draft import Draft
from nnsched.kernels.cuda.assembler import Assembler, Listing
from nnsched.kernels.cuda.rules import elementwise, movement, products, statistics, transformer, windows
from nnsched.memory.blocks import Strategy
from nnsched.ops.calls import is_concrete
from nnsched.ops.inference import specialised
from nnsched.ops.registry import signature_of

MAX_BYTES = 1 << 30
"""Of one tensor. Kernels count in 32 bits, which a GPU does twice as fast."""

_FAMILIES = elementwise, movement, products, statistics, transformer, windows
_RULES = {kind: rule for family in _FAMILIES for kind, rule in family.RULES.items()}
_REWRITES = {kind: each for kind, each in rewrites.REWRITES.items() if kind not in transformer.RULES}
_KINDS = {*_RULES, *_REWRITES, *layer.KINDS}


def objections(graph: Graph) -> list[str | None]:
    """For each operation, why it cannot be lowered for the graph's stored shapes."""
    known = specialised(graph, [type_.shape for type_ in graph.types(graph.inputs)], {})
    draft, reasons = Draft(known, _REWRITES), {}
    restated = replace(known, tensors=draft.tensors)  # type: ignore[arg-type]
    for operation in known.operations:
        draft.operations.clear()
        draft.keep(operation)
        parts = (_objection(site_of(restated, each)) for each in draft.operations)
        reasons[operation.outputs] = next(filter(None, parts), None)
    return [reasons.get(operation.outputs) for operation in graph.operations]  # The shapes decide the rest.


def _objection(site: Site) -> str | None:
    kind, call = site.operation.kind, site.call
    if kind not in _KINDS:
        return f"there is no GPU kernel for {kind}"
    if not is_concrete(call) or not all(type_.is_static for type_ in call.outputs):
        return "its shapes are not known before the run, so its launches cannot be captured"
    if not is_workable(call):
        return "one of its tensors is empty"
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
    graph = _rewritten(graph).pruned()
    sites = [site_of(graph, operation) for operation in graph.operations]
    for site in sites:
        if reason := _objection(site):
            raise Error(f"{site.operation.origin}: {reason}")
    uses = Counter([*graph.outputs, *(index for each in graph.operations for index in each.reads)])
    assembler = Assembler(graph, constants, multiprocessors)
    for item in fused(graph, sites, uses):
        if isinstance(item, Site):
            _RULES[item.operation.kind].emit(assembler, item)
        else:
            for each in item:
                (windows.emit_depthwise if windows.is_depthwise(each) else products.emit_layer)(
                    assembler, each
                )
    return assembler.finish(packing)


def _rewritten(graph: Graph) -> Graph:
    draft = Draft(graph, _REWRITES)
    for operation in graph.operations:
        draft.keep(operation)
    return replace(graph, tensors=tuple(draft.tensors), operations=tuple(draft.operations))
