"""The order of the passes."""

from collections.abc import Sequence
from functools import cache, partial

from nnsched.graph.graph import Graph, Operation
from nnsched.model.rewriting import folding, formulas, layout
from nnsched.model.rewriting.attention import attention
from nnsched.model.rewriting.draft import Allowance
from nnsched.model.rewriting.replay import Rule, rewritten

_RECOGNITION = (
    folding.neutral,
    folding.real_weights,
    folding.foregone_selection,
    formulas.gated_activation,
    formulas.softmax,
    formulas.layer_normalization,
    attention,
)
_SINKING = (layout.past_source, layout.past_reshape, layout.into_product)
_UNCOVERED = (formulas.layer_normalization, attention, folding.ahead_of_reshape)
"""Some patterns show only once transpositions have sunk, as a normalisation over channels does."""
_FOLDING = (folding.affine, folding.activation, folding.padding, layout.as_reshape)


def tidied(graph: Graph, allowance: Allowance) -> Graph:
    """A graph that computes the same, up to rounding, in the operations and layouts that devices prefer."""
    feeding = cache(layout.feeding_transpositions)

    def sinking(graph: Graph, operation: Operation) -> Sequence[Rule]:
        if operation in feeding(graph):
            return partial(layout.past_operands, at_a_cost=True), *_SINKING, layout.past_rows
        return layout.past_operands, *_SINKING

    graph = rewritten(graph, lambda *_: _RECOGNITION, allowance)
    graph = rewritten(graph, sinking, allowance)
    if sum(operation.kind == "TRANSPOSE" for operation in graph.operations) > 1:
        graph = rewritten(graph, sinking, allowance)  # Reshapings have merged, and may let more pass.
    graph = rewritten(graph, lambda *_: _UNCOVERED, allowance)
    return rewritten(graph, lambda *_: _FOLDING, allowance)
