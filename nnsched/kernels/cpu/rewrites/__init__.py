"""Restates operations that have no kernel of their own in terms of those that do."""

from dataclasses import replace

from nnsched.graph.graph import Graph
from nnsched.kernels.cpu.rewrites import arithmetic, layouts, movement, products
from nnsched.kernels.cpu.rewrites.dilation import with_dilations
from nnsched.kernels.cpu.rewrites.draft import Draft, Rewrite

REWRITES: dict[str, Rewrite] = {
    **layouts.REWRITES,
    **arithmetic.REWRITES,
    **movement.REWRITES,
    **products.REWRITES,
}


def rewritten(graph: Graph) -> Graph:
    """Some of its operations may no longer be needed."""
    draft = Draft(graph, REWRITES)
    for operation in with_dilations(graph):
        draft.keep(operation)
    return replace(graph, tensors=tuple(draft.tensors), operations=tuple(draft.operations))
