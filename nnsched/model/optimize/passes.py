"""The order of the optimiser's passes, and which may run before placement.

Before placement a graph must keep operations that drivers know, and a .tflite file or a built model
must keep those that its author wrote, since Android would place just those. So:

| Source          | Before placement           | After it, for our own kernels |
| .tflite         | `simplified`               | `recognized`, then `fused`    |
| builder, NNAPI  | nothing                    | `simplified` and the same two |
| .onnx           | `optimized`, which is all  | `fused`                       |

An .onnx file gets everything early, because its importer wraps each convolution in transpositions.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from nnsched.graph.graph import Graph, Operation
from nnsched.graph.limits import SPARE_CONSTANT_BYTES
from nnsched.graph.types import Kind
from nnsched.model.optimize import folding, formulas, layout
from nnsched.model.optimize.attention import attention
from nnsched.model.optimize.fusion import fused
from nnsched.model.optimize.replay import Rule, rewritten
from nnsched.model.optimize.rotary import rotary_embedding
from nnsched.model.optimize.values import Allowance, Node, Value
from nnsched.ops.inference import checked, fold_constants

_NORMALIZATIONS = (formulas.layer_normalization, formulas.rms_normalization)
_FORMULAS = (formulas.gated_activation, formulas.softmax, *_NORMALIZATIONS, rotary_embedding, attention)
_CLUES = (
    {"ERF"},
    {"TANH", "MUL"},
    {"RELU6", "MUL"},
    {"EXP", "REDUCE_MAX"},
    *({"ADD", mean, root} for mean in ("MEAN", "REDUCE_SUM") for root in ("SQRT", "RSQRT", "POW")),
    *({"MUL", "ADD", "CONCATENATION", sign} for sign in ("NEG", "SUB")),
    {"SOFTMAX", "BATCH_MATMUL"},
)
"""A graph can hold one of the formulas only if it has all the operations in one of these sets."""
_RECOGNITION = (
    folding.neutral,
    folding.real_weights,
    folding.real_matrix,
    folding.foregone_selection,
    *_FORMULAS,
)
_SINKING = (layout.past_source, layout.past_reshape, layout.into_product)
_UNCOVERED = (*_NORMALIZATIONS, formulas.centred_rms, attention, folding.ahead_of_reshape)
"""Some patterns show only once transpositions have sunk, as a normalisation over channels does."""
_FOLDING = (folding.affine, layout.as_reshape)


def optimized(graph: Graph, allowance: Allowance) -> Graph:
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
    graph = checked(rewritten(graph, lambda *_: _FOLDING, allowance))
    return replace(simplified(fused(graph)[0]), is_optimized=True)


def recognized(graph: Graph) -> Graph:
    """Makes single operations of formulas that were spelt out in float32. It takes known extents as fixed."""
    kinds = {operation.kind for operation in graph.operations}
    if graph.is_optimized or not any(clue <= kinds for clue in _CLUES):
        return graph

    def in_float32(graph: Graph, operation: Operation) -> Sequence[Rule]:
        types = graph.types((*operation.reads, *operation.outputs))
        return (*_FORMULAS, _into_normalization) if all(each.kind is Kind.FLOAT32 for each in types) else ()

    if any(operation.subgraphs for operation in graph.operations):
        return graph
    result = rewritten(graph.pruned(), in_float32, Allowance(SPARE_CONSTANT_BYTES))
    return result if len(result.operations) < len(graph.operations) else graph


def _into_normalization(node: Node) -> Value | None:
    """Folding into a layer's weights would copy them, so only a normalisation takes its scale and shift."""
    return (
        folding.affine(node) if any(each.made_by(*folding.NORMALIZATIONS) for each in node.operands) else None
    )


def simplified(graph: Graph) -> Graph:
    """A checked graph and its subgraphs with constants folded, each operation at its lowest level."""
    return fold_constants(_lowered(graph))


def _lowered(graph: Graph) -> Graph:
    return replace(graph, operations=tuple(_lowered_operation(graph, each) for each in graph.operations))


def _lowered_operation(graph: Graph, operation: Operation) -> Operation:
    attrs = {
        name: _lowered(value) if isinstance(value, Graph) else value
        for name, value in operation.attrs.items()
        if not _is_idle(graph, operation, name)
    }
    return replace(operation, attrs=attrs)


def _is_idle(graph: Graph, operation: Operation, attribute: str) -> bool:
    """Whether an attribute that NNAPI lacks makes no difference at the ranks that inference has found."""
    rank = graph.tensors[operation.outputs[0]].type.rank
    if attribute == "to_scalar":
        return rank not in (0, None)
    if attribute != "keep_dims" or operation.kind != "FULLY_CONNECTED" or rank != 2:
        return False
    # Without it, an open depth could be any multiple of the weights', and would be cut into more rows.
    return (graph.tensors[operation.reads[0]].type.shape or (None,))[-1] is not None
