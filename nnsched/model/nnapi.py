"""Turns a model as NNAPI states it, with numbered operands in positional lists, into a graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nnsched.core.errors import BadDataError, concerning, require
from nnsched.graph.graph import FromTensor, Graph, Operation, Origin, Tensor
from nnsched.graph.structure import check_size, check_structure, in_run_order
from nnsched.graph.types import ChannelScales, Kind, TensorType, are_compatible
from nnsched.ops.calls import attribute_value, call_of, check_call, feature_level, matching_types
from nnsched.ops.inference import checked
from nnsched.ops.registry import signature_of
from nnsched.ops.signature import Form, Param, Signature

SCALAR_KINDS = {
    "FLOAT32": Kind.FLOAT32,
    "FLOAT16": Kind.FLOAT16,
    "INT32": Kind.INT32,
    "UINT32": Kind.UINT32,
    "BOOL": Kind.BOOL,
}
TENSOR_KINDS = {
    "TENSOR_FLOAT32": Kind.FLOAT32,
    "TENSOR_FLOAT16": Kind.FLOAT16,
    "TENSOR_INT32": Kind.INT32,
    "TENSOR_BOOL8": Kind.BOOL,
    "TENSOR_QUANT8_ASYMM": Kind.QUINT8,
    "TENSOR_QUANT8_ASYMM_SIGNED": Kind.QINT8,
    "TENSOR_QUANT8_SYMM": Kind.QSYMM8,
    "TENSOR_QUANT8_SYMM_PER_CHANNEL": Kind.QCHANNEL8,
    "TENSOR_QUANT16_SYMM": Kind.QSYMM16,
    "TENSOR_QUANT16_ASYMM": Kind.QUINT16,
}
_NOT_ALLOWED = "NNAPI does not allow these types, ranks or arguments"


@dataclass(frozen=True, slots=True)
class Operand:
    type: str
    """NNAPI's name for it, without the ANEURALNETWORKS_ prefix."""
    dimensions: tuple[int, ...] = ()
    """0 is an unknown extent. A tensor without dimensions has an unknown rank."""
    scale: float = 0.0
    zero_point: int = 0
    channels: ChannelScales | None = None
    value: bytes | Graph | None = None
    omitted: bool = False

    @property
    def is_free(self) -> bool:
        """Whether it gets its value in a run."""
        return self.value is None and not self.omitted and self.type != "MODEL"


@dataclass(frozen=True, slots=True)
class PositionalOperation:
    kind: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def graph_from_nnapi(
    operands: Sequence[Operand],
    operations: Sequence[PositionalOperation],
    inputs: Sequence[int],
    outputs: Sequence[int],
    *,
    relaxed: bool = False,
) -> Graph:
    """A checked graph whose tensors have the operands' indices."""
    return replace(checked_as_nnapi(stated_graph(operands, operations, inputs, outputs)), relaxed=relaxed)


def stated_graph(
    operands: Sequence[Operand],
    operations: Sequence[PositionalOperation],
    inputs: Sequence[int],
    outputs: Sequence[int],
) -> Graph:
    """A graph whose structure is sound. Its shapes and values are yet to be checked."""
    require(operations, "a model needs at least one operation")
    require(len({*inputs, *outputs}) == len(inputs) + len(outputs), "inputs and outputs must all differ")
    tensors = []
    for index, operand in enumerate(operands):
        with concerning(f"operand {index}"):
            tensors.append(_tensor(operand))
    decoded = []
    for index, operation in enumerate(operations):
        origin = Origin(index, operation.kind)
        with concerning(origin):
            decoded.append(_decode(operation, origin, operands, tensors))
    graph = Graph(tuple(tensors), in_run_order(decoded), tuple(inputs), tuple(outputs))
    check_structure(graph)
    for index in (*inputs, *outputs):
        check_free(operands, index)
    return graph


def check_free(operands: Sequence[Operand], index: int) -> None:
    free = operands[index].is_free
    require(free, f"operand {index} is constant, omitted or a model, so it cannot be an input or output")


def checked_as_nnapi(stated: Graph) -> Graph:
    graph = checked(stated)
    for each in graph.operations:
        with concerning(each.origin):
            require(feature_level(graph, each), _NOT_ALLOWED)
            _check_subgraph_shapes(graph, each)
    return graph


def check_signature(kind: str, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> None:
    """What can be told of one operation while its operands may yet be given values, or be omitted."""
    given = [each if each.type == "MODEL" else replace(each, value=None) for each in (*inputs, *outputs)]
    tensors, indices = tuple(map(_tensor, given)), tuple(range(len(given)))
    positional = PositionalOperation(kind, indices[: len(inputs)], indices[len(inputs) :])
    operation = _decode(positional, Origin(0, kind), given, tensors)
    graph = Graph(tensors, (operation,), (), ())
    signature, call = signature_of(kind), call_of(graph, operation)
    counts = signature.outputs or [len(outputs) or 1]
    require(len(outputs) in counts, f"it cannot have {len(outputs)} outputs")
    row = matching_types(signature, call)
    require(row and row.level, _NOT_ALLOWED)
    # An operand that will be omitted usually has no shape, and one with scales may not have them yet.
    if all(
        each.is_static and (each.kind is not Kind.QCHANNEL8 or each.channels) for each in call.inputs if each
    ):
        check_call(signature, call)
        require(feature_level(graph, operation), _NOT_ALLOWED)


def _check_subgraph_shapes(graph: Graph, operation: Operation) -> None:
    """In NNAPI a subgraph accepts only the shapes that it declares."""
    for subgraph in operation.subgraphs:
        passed = graph.types(operation.reads[len(operation.reads) - len(subgraph.inputs) :])
        for given, own in zip(passed, subgraph.types(subgraph.inputs), strict=True):
            require(are_compatible(given.shape, own.shape), f"a subgraph that takes {own} is given {given}")


def tensor_type(operand: Operand) -> TensorType:
    if (operand.scale, operand.zero_point) != (0, 0):
        scaled = operand.type == "TENSOR_INT32" or ("QUANT" in operand.type and operand.channels is None)
        require(scaled, f"{operand.type} cannot have a scale or a zero point")
    if operand.type in SCALAR_KINDS:
        require(not operand.dimensions, f"a scalar of type {operand.type} cannot have dimensions")
        return TensorType(SCALAR_KINDS[operand.type], ())
    require(operand.type in TENSOR_KINDS, f"there is no tensor type {operand.type}")
    shape = tuple(extent or None for extent in operand.dimensions) or None
    return TensorType(TENSOR_KINDS[operand.type], shape, operand.scale, operand.zero_point, operand.channels)


def _tensor(operand: Operand) -> Tensor:
    if operand.type == "MODEL" or operand.omitted:
        return Tensor(TensorType(Kind.BOOL, ()))  # Holds the index; no operation will read it.
    type_ = tensor_type(operand)
    if not isinstance(operand.value, bytes):
        return Tensor(type_)
    check_size(type_)
    require(type_.is_static, f"a constant needs a known shape, not {type_}")
    require(
        len(operand.value) == type_.nbytes, f"{type_} takes {type_.nbytes} bytes, not {len(operand.value)}"
    )
    if type_.kind is Kind.BOOL:  # Any byte but zero is true, while numpy expects 0 or 1.
        return Tensor(
            type_, value=np.asarray(np.frombuffer(operand.value, np.uint8).reshape(type_.extents) != 0)
        )
    return Tensor(type_, value=np.frombuffer(operand.value, type_.dtype).reshape(type_.extents))


def _decode(
    operation: PositionalOperation, origin: Origin, operands: Sequence[Operand], tensors: Sequence[Tensor]
) -> Operation:
    signature = signature_of(operation.kind)
    for index in (*operation.inputs, *operation.outputs):
        require(0 <= index < len(operands), f"there is no operand {index}")
    given = [operands[index] for index in operation.inputs]
    names = next(filter(None, (_match(signature, form, given) for form in signature.forms)), None)
    if names is None:
        raise BadDataError(f"NNAPI has no form of it that takes ({', '.join(each.type for each in given)})")
    for index in operation.outputs:
        require(_is_data(signature, "output", operands[index]), f"an output cannot be {operands[index].type}")
        require(not operands[index].omitted, f"operand {index} is omitted, so it cannot be written")
    inputs: dict[str, list[int | None]] = {name: [] for name in signature.input_names}
    attrs: dict[str, Any] = {}
    for name, index, operand in zip(names, operation.inputs, given, strict=True):
        if name in inputs:
            inputs[name].append(None if operand.omitted else index)
        elif isinstance(operand.value, Graph):
            attrs[name] = operand.value
        elif (value := tensors[index].value) is not None:
            attrs[name] = attribute_value(signature, name, value)
        elif not operand.omitted:
            attrs[name] = FromTensor(index)
    variadic = signature.input_names[-1] if signature.is_variadic else None
    flat = tuple(
        index for name, each in inputs.items() for index in (each if name == variadic else each or [None])
    )
    return Operation(operation.kind, flat, operation.outputs, attrs, origin)


def _match(signature: Signature, form: Form, given: Sequence[Operand]) -> list[str] | None:
    """The name of each operand, if they fit the form."""
    names = form.operands.split()
    if signature.is_variadic:
        at = names.index(signature.input_names[-1])
        names[at : at + 1] = [names[at]] * (len(given) - len(names) + 1)
    if len(names) != len(given):
        return None
    half = any(operand.type == "TENSOR_FLOAT16" for operand in given)
    real = "FLOAT16" if half else "FLOAT32"
    accepted = {
        Param.INT: "INT32",
        Param.FLOAT: real,
        Param.NUMBER: real if any(each.type.startswith("TENSOR_FLOAT") for each in given) else "INT32",
        Param.BOOL: "BOOL",
        Param.INTS: "TENSOR_INT32",
        Param.GRAPH: "MODEL",
    }
    fits = (
        operand.type == accepted[signature.attrs[name].param]
        if name in signature.attrs
        else _is_data(signature, name, operand)
        for name, operand in zip(names, given, strict=True)
    )
    return names if all(fits) else None


def _is_data(signature: Signature, name: str, operand: Operand) -> bool:
    if not any(row.inputs or row.outputs for row in signature.types):  # IF and WHILE pass anything on.
        return operand.type != "MODEL"
    return operand.type in (SCALAR_KINDS if name in signature.nnapi_scalars else TENSOR_KINDS)
