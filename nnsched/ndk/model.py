"""A model is being built, and then is finished or invalid for good."""

from collections.abc import Sequence
from dataclasses import replace

from nnsched.core.errors import BadDataError, BadStateError, Error, concerning, require
from nnsched.graph.graph import Graph, Operation
from nnsched.graph.limits import MAX_OPERATIONS, MAX_TENSORS
from nnsched.graph.structure import check_extent, check_size, check_type
from nnsched.graph.types import Array, ChannelScales, Kind
from nnsched.model import model, nnapi
from nnsched.model.nnapi import Operand, PositionalOperation, tensor_type
from nnsched.ndk import device
from nnsched.ndk.codes import COPIED_AT_ONCE, OPERATIONS
from nnsched.ndk.handles import Handled
from nnsched.ndk.memory import Memory
from nnsched.ndk.pointers import bytes_at, null


class Model(Handled):
    def __init__(self) -> None:
        self.operands: list[Operand] = []
        self.inputs: Sequence[int] = ()
        self.outputs: Sequence[int] = ()
        self._operations: list[PositionalOperation] = []
        self._borrowed: dict[int, Array] = {}
        self._relaxed, self._building = False, True
        self._graph: Graph | None = None
        self._flaw: Error | None = None
        """A fault of shapes or values. On Android `finish` passes those, so compiling reports it."""

    def add_operand(self, operand: Operand) -> None:
        self._require_building()
        require(len(self.operands) < MAX_TENSORS, f"a model may have {MAX_TENSORS:,} operands")
        check_operand(operand)
        self.operands.append(operand)

    def set_value(self, index: int, buffer: int, length: int) -> None:
        if length and not buffer:
            raise null("buffer")
        operand = self._mutable(index)
        if buffer:
            self._hold(index, bytes_at(buffer, length), borrow=length > COPIED_AT_ONCE)
        else:
            self._set(index, replace(operand, value=None, omitted=True))

    def set_value_from_memory(self, index: int, memory: Memory, offset: int, length: int) -> None:
        self._mutable(index)
        self._hold(index, memory.constant(offset, length), borrow=True)

    def set_value_from_model(self, index: int, value: "Model") -> None:
        operand, graph = self._mutable(index), value.graph()
        require(operand.type == "MODEL", f"operand {index} is a {operand.type}, not a MODEL")
        self._set(index, replace(operand, value=graph, omitted=False))
        self._flaw = self._flaw or (value._flaw and value._flaw.within(f"the model in operand {index}"))

    def _hold(self, index: int, data: Array, *, borrow: bool) -> None:
        with concerning(f"operand {index}"):
            type_ = tensor_type(self.operands[index])
            require(type_.is_static, f"a constant needs a known shape, not {type_}")
            require(len(data) == type_.nbytes, f"{type_} takes {type_.nbytes} bytes, not {len(data)}")
        self._set(
            index, replace(self.operands[index], value=b"" if borrow else data.tobytes(), omitted=False)
        )
        if borrow:
            self._borrowed[index] = data

    def _set(self, index: int, operand: Operand) -> None:
        self.operands[index] = operand
        self._borrowed.pop(index, None)

    def set_scales(self, index: int, scales: ChannelScales) -> None:
        operand = replace(self._mutable(index), channels=scales)
        with concerning(f"operand {index}"):
            check_type(tensor_type(operand))
        self.operands[index] = operand

    def add_operation(self, code: int, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> None:
        self._require_building()
        require(len(self._operations) < MAX_OPERATIONS, f"a model may have {MAX_OPERATIONS:,} operations")
        require(0 <= code < len(OPERATIONS), f"there is no operation {code}")
        with concerning(kind := OPERATIONS[code]):
            nnapi.check_signature(kind, [*map(self._mutable, inputs)], [*map(self._mutable, outputs)])
        self._operations.append(PositionalOperation(kind, inputs, outputs))

    def identify(self, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> None:
        self._require_building()
        for index in (*inputs, *outputs):
            self._mutable(index)
            nnapi.check_free(self.operands, index)
        require(len({*inputs, *outputs}) == len(inputs) + len(outputs), "inputs and outputs must all differ")
        self.inputs, self.outputs = inputs, outputs

    def relax(self, allow: bool) -> None:
        self._require_building()
        self._relaxed = bool(allow)

    def finish(self) -> None:
        self._require_building()
        self._building = False
        while self._borrowed:
            index, data = self._borrowed.popitem()
            self.operands[index] = replace(self.operands[index], value=data.tobytes())
        graph = nnapi.stated_graph(self.operands, self._operations, self.inputs, self.outputs)
        require(self.inputs and self.outputs, "a model needs at least one input and one output")
        written = {*self.inputs, *(index for each in self._operations for index in each.outputs)}
        for index, operand in enumerate(self.operands):
            unset = operand.value is None and not operand.omitted and index not in written
            require(not unset, f"nothing gives operand {index} a value")
        check_extent(graph)
        try:
            graph = nnapi.checked_as_nnapi(graph)
        except BadDataError as flaw:
            self._flaw = self._flaw or flaw
        self._graph = graph

    def graph(self) -> Graph:
        if self._graph is None:
            raise BadStateError(f"the model is {'not finished' if self._building else 'invalid'}")
        return self._graph

    def runnable(self) -> model.Model:
        graph = self.graph()
        if self._flaw:
            raise self._flaw.within("the model is invalid")
        return model.Model(_with_relaxed(graph, self._relaxed))

    def supported_operations(self, devices: Sequence[device.Device]) -> list[bool]:
        if devices:  # An empty list is the first fault, and a repeated device the last.
            self.graph()
        chosen = device.distinct(devices)
        answers = device.runtime().supported_operations_sync(self.runnable(), devices=chosen)
        return [each.supported for each in answers]

    def _require_building(self) -> None:
        if not self._building:
            raise BadStateError("a model cannot change once it is finished")

    def _mutable(self, index: int) -> Operand:
        self._require_building()
        require(0 <= index < len(self.operands), f"there is no operand {index}")
        return self.operands[index]


def check_operand(operand: Operand) -> None:
    if operand.type == "MODEL":
        require(operand == Operand("MODEL"), "a MODEL has no dimensions, scale or zero point")
    elif (type_ := tensor_type(operand)).kind is Kind.QCHANNEL8:  # Its scales come in a later call.
        require(not type_.scale and not type_.zero_point, f"{operand.type} has no one scale or zero point")
        check_size(type_)
    else:
        require(type_.kind.is_quantized or not type_.zero_point, f"{operand.type} has no zero point")
        check_type(type_)


def _with_relaxed(graph: Graph, relaxed: bool) -> Graph:
    """The main model's setting overrides those of the models that it refers to."""

    def inside(operation: Operation) -> Operation:
        attrs = operation.attrs
        bodies = {
            name: _with_relaxed(each, relaxed) for name, each in attrs.items() if isinstance(each, Graph)
        }
        return replace(operation, attrs={**attrs, **bodies}) if bodies else operation

    return replace(graph, operations=tuple(map(inside, graph.operations)), relaxed=True) if relaxed else graph
