"""One of the file's operators, with the means to state it as operations of the graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nnsched.core.errors import BadDataError, require
from nnsched.graph.graph import FromTensor, Operation
from nnsched.graph.limits import MAX_RANK
from nnsched.graph.types import Array, Kind, TensorType
from nnsched.model.tflite.flexbuffer import read_flexbuffer
from nnsched.model.tflite.reader import FileTensor, Operator
from nnsched.model.tflite.scope import Scope
from nnsched.ops.calls import attribute_value, make_call, matching_types
from nnsched.ops.numeric import Activation
from nnsched.ops.registry import signature_of
from nnsched.ops.signature import Param

_ACTIVATIONS = {1: "RELU", 2: "RELU1", 3: "RELU6", 4: "TANH"}


@dataclass(frozen=True, slots=True)
class Node:
    """Inputs are counted by their *slot* in the operator's list."""

    scope: Scope
    operator: Operator

    @property
    def name(self) -> str:
        return self.operator.origin.name

    def option(self, name: str, default: Any = 0) -> Any:
        return self.operator.options.get(name, default)

    def lack(self, feature: str) -> None:
        """Notes something that nnsched cannot do. Loading goes on, to find the rest, and then fails."""
        self.scope.conversion.needs.setdefault(feature, self.operator)

    def skip(self, feature: str) -> None:
        """Like `lack`, where the operator cannot be converted at all."""
        self.lack(feature)
        for position in self.operator.outputs:
            self.scope.define(position)

    def custom_options(self, types: Mapping[str, type]) -> dict[str, Any]:
        """Those of a custom operator's options that are present. A `tuple` holds integers."""
        options, unknown = read_flexbuffer(self.operator.custom_options, types)
        for key in unknown:
            self.lack(f"{self.name} with the option {key[:100]!a}")
        return options

    def has(self, slot: int) -> bool:
        return slot < len(self.operator.inputs) and self.operator.inputs[slot] is not None

    def position(self, slot: int) -> int:
        position = self.operator.inputs[slot] if self.has(slot) else None
        if position is None:
            raise BadDataError(f"its input {slot} is missing")
        return position

    def stored(self, slot: int) -> FileTensor:
        return self.scope.subgraph.tensors[self.position(slot)]

    def input(self, slot: int) -> int:
        return self.scope.read(self.position(slot))

    def optional(self, slot: int) -> int | None:
        return self.input(slot) if self.has(slot) else None

    def weights(self, slot: int) -> int:
        """Like `input`. Early converters stored symmetric weights for float data as uint8, bits unchanged."""
        index = self.input(slot)
        type_, value = self.type(index), self.value(index)
        if value is None or (type_.kind, type_.zero_point) != (Kind.QUINT8, 0) or not self.is_float:
            return index
        return self.scope.add(replace(type_, kind=Kind.QINT8), self.stored(slot).name, value.view(np.int8))

    def type(self, index: int) -> TensorType:
        return self.scope.tensors[index].type

    def value(self, index: int) -> Array | None:
        return self.scope.tensors[index].value

    def output_positions(self, count: int) -> tuple[int, ...]:
        outputs = self.operator.outputs
        require(len(outputs) == count, f"it must have {count} outputs, not {len(outputs)}")
        return outputs

    @property
    def output_type(self) -> TensorType:
        require(self.operator.outputs, "it has no output")
        return self.scope.stored_type(self.operator.outputs[0])

    @property
    def is_float(self) -> bool:
        return self.output_type.kind.is_float

    def attribute(self, kind: str, name: str, index: int) -> Any:
        """The attribute that a tensor supplies, now if it is a constant and otherwise at run time."""
        signature, value = signature_of(kind), self.value(index)
        if signature.attrs[name].param in (Param.INT, Param.INTS):
            require(
                self.type(index).dtype.kind in "iu",
                f"{name} must be of an integer type, not {self.type(index)}",
            )
        if value is None:
            return FromTensor(index)
        fits = value.size <= max(2 * MAX_RANK, len(self.operator.outputs))
        require(fits, f"{name} has {value.size:,} values, which is more than it can use")
        return attribute_value(signature, name, value)

    def pair(self, slot: int, name: str) -> tuple[Any, ...]:
        """The two integer attributes that one input supplies."""
        values = self.attribute("RESHAPE", "shape", self.input(slot))
        if isinstance(values, FromTensor):
            halves = [self.scope.add(self.type(values.index).with_shape(None)) for _ in range(2)]
            self.emit("SPLIT", [values.index], halves, {"num_splits": 2})
            return tuple(map(FromTensor, halves))
        require(len(values) == 2, f"{name} must have 2 values, not {len(values)}")
        return tuple(values)

    def emit(
        self, kind: str, inputs: Sequence[int | None], outputs: Sequence[int], attrs: Mapping[str, Any]
    ) -> None:
        signature = signature_of(kind)
        given = [None if index is None else self.type(index) for index in inputs]
        call = make_call(signature, given, [self.type(index) for index in outputs], attrs)
        if matching_types(signature, call) is None:
            sources = ", ".join(dict.fromkeys(str(type_.kind) for type_ in given if type_))
            self.lack(f"{self.name} from {sources} to {self.output_type.kind}")
        defaults = signature.defaults
        attrs = {name: value for name, value in attrs.items() if value != defaults.get(name)}
        operation = Operation(kind, tuple(inputs), tuple(outputs), attrs, self.operator.origin)
        self.scope.operations.append(operation)

    def compute(self, kind: str, inputs: Sequence[int | None], type_: TensorType, **attrs: Any) -> int:
        """An operation on the way to the operator's result. Only the kind and scale of `type_` count."""
        index = self.scope.add(type_.with_shape(None))
        self.emit(kind, inputs, [index], attrs)
        return index

    def as_float(self, index: int) -> int:
        if not self.type(index).kind.is_quantized:
            return index
        return self.compute("DEQUANTIZE", [index], TensorType(Kind.FLOAT32, None))

    def finish(self, kind: str, inputs: Sequence[int | None], /, **attrs: Any) -> None:
        """The operation that gives the operator's outputs.

        An activation that it cannot fuse, or a change of scale that it cannot make, follows it.
        """
        signature, activation = signature_of(kind), attrs.pop("activation", Activation.NONE)
        if "activation" in signature.attrs and activation in set(Activation):
            attrs["activation"], activation = activation, Activation.NONE
        if activation:
            require(activation in _ACTIVATIONS, f"there is no fused activation {activation}")
            self.finish(_ACTIVATIONS[activation], [self.compute(kind, inputs, self.output_type, **attrs)])
            return
        outputs = [self.scope.define(position) for position in self.operator.outputs]
        results = outputs
        if signature.keeps_quantization and inputs and inputs[0] is not None:
            results = [self._scaled_like(inputs[0], index) for index in outputs]
        self.emit(kind, inputs, results, attrs)
        for result, output in zip(results, outputs, strict=True):
            if result != output:
                self.emit("QUANTIZE", [result], [output], {})

    def _scaled_like(self, source: int, output: int) -> int:
        wanted, declared = self.type(source), self.type(output)
        comparable = declared.kind.is_quantized and declared.kind is wanted.kind
        if not comparable or wanted.quantization == declared.quantization:
            return output
        return self.scope.add(wanted.with_shape(None))
