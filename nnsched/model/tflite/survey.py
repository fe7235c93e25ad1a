"""Finds the subgraphs that a run can reach, and refuses too many of them before any is converted."""

from dataclasses import dataclass

from nnsched.core.errors import concerning, require
from nnsched.graph.limits import MAX_NESTING, MAX_OPERATIONS
from nnsched.model.tflite.control import CALLED_SUBGRAPHS
from nnsched.model.tflite.reader import File, Subgraph, in_range

_TOO_DEEP = f"subgraphs are nested beyond the limit of {MAX_NESTING}"
_SPARE_BULK = 8 * MAX_OPERATIONS


@dataclass(frozen=True, slots=True)
class _Extent:
    operators: int
    bulk: int
    nesting: int


def _measure(file: File, number: int, callers: tuple[int, ...], extents: dict[int, _Extent]) -> _Extent:
    require(number not in callers, f"subgraph {number} calls itself")
    require(len(callers) <= MAX_NESTING, _TOO_DEEP)
    if number not in extents:
        operators, called = file.subgraphs[number].operators, []
        for operator in operators:
            for option in CALLED_SUBGRAPHS.get(operator.origin.name, ()):
                with concerning(operator.origin):
                    callee = in_range(operator.options.get(option, 0), len(file.subgraphs), "subgraph")
                    called.append(_measure(file, callee, (*callers, number), extents))
        extents[number] = _Extent(
            len(operators) + sum(each.operators for each in called),
            _bulk(file.subgraphs[number]) + sum(each.bulk for each in called),
            max((each.nesting + 1 for each in called), default=0),
        )
    return extents[number]


def reachable_subgraphs(file: File, entry: int) -> list[int]:
    extents: dict[int, _Extent] = {}
    whole = _measure(file, entry, (), extents)
    require(whole.nesting <= MAX_NESTING, _TOO_DEEP)
    require(
        whole.operators <= MAX_OPERATIONS, f"the model is above the limit of {MAX_OPERATIONS:,} operations"
    )
    require(whole.bulk <= file.size + _SPARE_BULK, "it uses large subgraphs over and over")
    return sorted(extents)


def _bulk(subgraph: Subgraph) -> int:
    """What each use of it costs to convert, apart from its operators and its constants."""
    operands = sum(len(operator.inputs) + len(operator.outputs) for operator in subgraph.operators)
    details = sum(len(tensor.name) // 64 + len(tensor.quantization.scales) for tensor in subgraph.tensors)
    return len(subgraph.inputs) + len(subgraph.outputs) + operands + details
