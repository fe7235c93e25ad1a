"""Restates operations that have no kernel of their own in terms of those that do."""

from collections.abc import Mapping
from dataclasses import replace

from nnsched.graph.graph import Graph
from nnsched.kernels.lowering.decompositions import arithmetic, layouts, movement, products
from nnsched.kernels.lowering.decompositions.decomposer import Decomposer, Decomposition
from nnsched.kernels.lowering.decompositions.dilation import with_dilations

DECOMPOSITIONS: dict[str, Decomposition] = {
    **layouts.DECOMPOSITIONS,
    **arithmetic.DECOMPOSITIONS,
    **movement.DECOMPOSITIONS,
    **products.DECOMPOSITIONS,
}


def decomposed(graph: Graph, decompositions: Mapping[str, Decomposition] = DECOMPOSITIONS) -> Graph:
    """Some of its operations may no longer be needed."""
    decomposer = Decomposer(graph, decompositions)
    for operation in with_dilations(graph):
        decomposer.keep(operation)
    return replace(graph, tensors=tuple(decomposer.tensors), operations=tuple(decomposer.operations))
