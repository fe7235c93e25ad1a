"""One node of the file, held against its schema, as converters see it."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

from onnx import AttributeProto, NodeProto, TensorProto, defs, helper

from nnsched.core.errors import BadDataError, require
from nnsched.graph.types import Kind
from nnsched.model.onnx.errors import UnsupportedError, printable, support
from nnsched.model.onnx.scope import Scope
from nnsched.model.onnx.sequences import Item, TensorSequence
from nnsched.model.onnx.tensors import WIDENED, kind_of
from nnsched.model.optimize.movement import cast
from nnsched.model.optimize.values import Value

_WITHOUT_EFFECT = {
    "saturate",
    "round_mode",
    "stash_type",
    "sorted",
    "ratio",
    "seed",
    "consumed_inputs",
}
"""Attributes that matter only to training, to types that are refused, or to what is left unspecified."""
_TAKING_HALF_BYTES = ("Cast", "DequantizeLinear", "GatherBlockQuantized")


@cache
def schema_of(name: str, opset: int) -> defs.OpSchema | None:
    if name == "LayerNormalization":  # ONNX Runtime's optimisers write it into files of any opset.
        opset = max(opset, 17)
    return defs.get_schema(name, opset) if defs.has(name, opset) else None


class Operator:
    def __init__(self, scope: Scope, node: NodeProto, schema: defs.OpSchema) -> None:
        self.scope, self.builder, self.node, self.schema = scope, scope.builder, node, schema
        self.version: int = schema.since_version
        self._declared, self._given = schema.attributes, {each.name: each for each in node.attribute}
        self._unread = self._given.keys() - _WITHOUT_EFFECT
        self._widens, self._widened = False, set[str]()
        self._check()

    def _check(self) -> None:
        schema, inputs, outputs = self.schema, len(self.node.input), len(self.node.output)
        require(schema.min_input <= inputs <= schema.max_input, f"it cannot have {inputs} inputs")
        require(schema.min_output <= outputs <= schema.max_output, f"it cannot have {outputs} outputs")
        for name, attribute in self._given.items():
            require(name in self._declared, f"it has no attribute {name!r} in opset {self.scope.opset}")
            wanted: Any = self._declared[name].type
            valid = attribute.type == int(wanted) and not attribute.ref_attr_name
            require(valid, f"its attribute {name} must be of type {wanted.name}")
        for name, declared in self._declared.items():
            require(name in self._given or not declared.required, f"it needs the attribute {name}")

    def check_all_read(self) -> None:
        """An attribute that the converter ignored, perhaps from a later opset, could change the result."""
        for name in sorted(self._unread):
            support(self.is_default(name), f"{self.schema.name} with {name}")

    def is_default(self, name: str) -> bool:
        return bool(self[name] == _python(self._declared[name].default_value))

    def __getitem__(self, name: str) -> Any:
        """An attribute, or its default in this opset, or None."""
        self._unread.discard(name)
        if name not in self._declared:
            return None
        return _python(self._given[name] if name in self._given else self._declared[name].default_value)

    def choice(self, name: str, *known: str) -> str:
        value: str = self[name]
        support(value in known, f"{self.schema.name} with {name}={printable(value)}")
        return value

    def optional(self, position: int) -> Value | None:
        names = self.node.input
        if position >= len(names) or not names[position]:
            return None
        stored = self.scope.stored(names[position])
        if stored and stored.data_type in WIDENED and self.schema.name not in _TAKING_HALF_BYTES:
            kind_of(stored.data_type)  # It is refused, since any other result would depend on the width.
        value = self.scope.read(names[position])
        if self._widens and value.kind is Kind.FLOAT16:
            self._widened.add(_type_variable(self.schema.inputs, position))
            return cast(value, Kind.FLOAT32)
        return value

    def widen(self) -> None:
        """From now on float16 inputs read as float32, so that no step of a decomposition overflows."""
        self._widens = True

    def narrowed(self, position: int, result: Value) -> Value:
        """An output in the type that it has in the file."""
        is_wide = _type_variable(self.schema.outputs, position) in self._widened
        return cast(result, Kind.FLOAT16) if is_wide else result

    def input(self, position: int = 0) -> Value:
        value = self.optional(position)
        if value is None:
            raise BadDataError(f"input {position} cannot be omitted")
        return value

    def sequence(self) -> TensorSequence:
        """The first input."""
        item = self.scope.item(self.node.input[0])
        if isinstance(item, Value):
            raise BadDataError(f"it needs a sequence, not {item.type}")
        return item

    @property
    def inputs(self) -> list[Value]:
        return [self.input(position) for position in range(len(self.node.input))]

    def argument(self, name: str, kind: Kind = Kind.INT64) -> Value | None:
        """What is an attribute in older opsets and an input in later ones."""
        if name in self._declared:
            return None if self[name] is None else self.builder.constant(self[name], kind)
        names = [each.name for each in self.schema.inputs]
        return self.optional(names.index(name)) if name in names else None

    def needed(self, name: str, kind: Kind = Kind.INT64) -> Value:
        value = self.argument(name, kind)
        if value is None:
            raise BadDataError(f"it needs {name}")
        return value

    def known(self, value: Value, what: str) -> Any:
        """A constant, as Python's numbers."""
        if value.array is None:
            raise UnsupportedError(f"{self.schema.name} whose {what} is not a constant")
        return value.array.tolist()

    def extents(self, value: Value, what: str, axes: slice = slice(None)) -> list[int]:
        known = [dim for dim in value.dims[axes] if isinstance(dim, int)]
        support(len(known) == len(value.dims[axes]), f"{self.schema.name} whose {what} has unknown extents")
        return known

    def wants(self, output: int) -> bool:
        return output < len(self.node.output) and bool(self.node.output[output])


Results = Sequence[Item | TensorProto | None]
Converter = Callable[[Operator], Item | Results | None]
"""Gives the outputs, or None to leave the operator to its schema's function body."""


def widening(converter: Converter) -> Converter:
    """For an operator that always takes several steps of arithmetic."""

    @wraps(converter)
    def convert(op: Operator) -> Item | Results | None:
        op.widen()
        return converter(op)

    return convert


def at_least_float32(x: Value) -> Value:
    return x if x.kind.is_float and x.kind is not Kind.FLOAT16 else cast(x, Kind.FLOAT32)


def _type_variable(parameters: Sequence[defs.OpSchema.FormalParameter], position: int) -> str:
    """Operands that share one have the same element type. The last parameter may repeat."""
    return parameters[min(position, len(parameters) - 1)].type_str


def _python(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [each.decode(errors="replace") for each in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
