"""A graph under construction, which infers shapes, folds constants and computes nothing twice."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnsched.core.errors import require
from nnsched.core.spill import is_spilled
from nnsched.graph.graph import FromTensor, Graph, Operation, Origin, Tensor
from nnsched.graph.limits import MAX_OPERATIONS
from nnsched.graph.structure import check_size
from nnsched.graph.types import Array, Kind, TensorType
from nnsched.model.optimize.contents import MAX_ITEMS, items_of
from nnsched.model.optimize.extents import Dim, Dims, Unknown, dims_of, shape_of
from nnsched.model.optimize.shapes import inferred_dims
from nnsched.model.optimize.values import Allowance, Builder, Node, Value
from nnsched.ops.calls import attribute_value, check_call, is_concrete, make_call, output_types
from nnsched.ops.reference import run_call
from nnsched.ops.registry import signature_of
from nnsched.ops.signature import Call

_MODEST = 2**18
"""Elements. A constant may swell to this size when it is folded, and no further."""
_MAX_WORK_PER_ELEMENT = 64


class GraphBuilder(Builder):
    """Importers and passes add operations, and get back the simplest values that equal their outputs."""

    def __init__(self, allowance: Allowance) -> None:
        self.allowance = allowance
        self.origin = Origin(0, "")
        """Given to the operations that are added."""
        self._nodes: dict[Node, list[Value]] = {}
        self._known: dict[Hashable, list[Value]] = {}
        self._homes: dict[Unknown, tuple[Value, int]] = {}
        """Where a run can read each extent."""

    def input(self, type_: TensorType, name: str = "") -> Value:
        check_size(type_)
        value = Value(self, type_, dims_of(type_.shape), name=name)
        self.offer_extents(value)
        return value

    def constant(self, numbers: Any, like: Kind | TensorType = Kind.INT64, name: str = "") -> Value:
        with np.errstate(over="ignore"):
            array = np.asarray(numbers, like.dtype)
        type_ = _as_type(like).with_shape(array.shape)
        check_size(type_)
        value = Value(self, type_, array.shape, self.allowance.spill.keep(array), name=name)
        if array.size > MAX_ITEMS:
            return value
        if array.ndim <= 1 and type_.kind in (Kind.INT32, Kind.INT64):
            value.items = tuple(array.reshape(-1).tolist())
        return self._known.setdefault((type_, array.tobytes()), [value])[0]

    def apply(
        self, kind: str, *inputs: Value | None, to: Kind | TensorType | None = None, **attrs: Any
    ) -> Value:
        """`to` is the type of the output apart from its shape; by default, that of the first input."""
        like = to or next(value.type for value in inputs if value)
        return self.apply_many(kind, inputs, [_as_type(like).with_shape(None)], **attrs)[0]

    def apply_many(
        self, kind: str, inputs: Sequence[Value | None], to: Sequence[Kind | TensorType], **attrs: Any
    ) -> list[Value]:
        """Shapes in `to` are believed where inference finds none."""
        return self.add(Node(kind, tuple(inputs), attrs, tuple(map(_as_type, to)), self.origin))

    def add(self, node: Node, *, fold: bool = True) -> list[Value]:
        """Its outputs, or simpler values that equal them."""
        self.allowance.operations -= 1
        require(
            self.allowance.operations > 0, f"the model is above the limit of {MAX_OPERATIONS:,} operations"
        )
        signature = signature_of(node.kind)
        node = replace(node, attrs=_settled(node))
        key = node.kind, node.inputs, frozenset(node.attrs.items()), node.types, fold
        if key in self._known and not signature.is_random:
            return self._known[key]
        attrs = {
            name: FromTensor(0) if isinstance(each, Value) else each for name, each in node.attrs.items()
        }
        call = make_call(
            signature, [value.type if value else None for value in node.inputs], node.types, attrs
        )
        check_call(signature, call)
        shapes: Sequence[Dims | None]
        if is_concrete(call):
            call = replace(call, outputs=output_types(signature, call))
            shapes = [dims_of(type_.shape) for type_ in call.outputs]
        else:
            shapes = inferred_dims(node)
        outputs = [self._output(node, *each) for each in zip(node.types, shapes, strict=True)]
        simpler = fold and (self._folded(node, call) or self._from_extents(node, outputs[0]))
        if not simpler:
            self._nodes[node] = outputs
        self._known[key] = simpler or outputs
        return self._known[key]

    def _output(self, node: Node, declared: TensorType, dims: Dims | None) -> Value:
        if dims is None:
            dims = dims_of(declared.shape)
        elif declared.shape is not None:
            pairs = zip(dims, declared.shape, strict=True)
            dims = tuple(dim if isinstance(dim, int) or extent is None else extent for dim, extent in pairs)
        value = Value(self, declared.with_shape(shape_of(dims)), dims, node=node)
        check_size(value.type)
        value.items = items_of(node, value)
        return value

    def _folded(self, node: Node, call: Call) -> list[Value] | None:
        signature, arrays = signature_of(node.kind), [value.array if value else None for value in node.inputs]
        if any(value.array is None for value in node.operands) or not is_concrete(call):
            return None
        if signature.is_random or any(isinstance(each, Graph) for each in node.attrs.values()):
            return None
        most = max(_MODEST, sum(value.type.size for value in node.operands))
        if not all(type_.is_static for type_ in call.outputs):
            return None
        size, nbytes = (sum(getattr(type_, name) for type_ in call.outputs) for name in ("size", "nbytes"))
        if size > most or signature.work(call) > _MAX_WORK_PER_ELEMENT * most:
            return None
        if size > MAX_ITEMS and not self.allowance.take(nbytes):
            return None
        return list(map(self.constant, run_call(signature, call, arrays), node.types))

    def _from_extents(self, node: Node, value: Value) -> list[Value] | None:
        """Shape arithmetic that only picks extents reads them at their homes, so that the rest can go."""
        if node.kind == "SHAPE":
            self.offer_extents(node.source)
        if value.items is None or not all(map(self.can_read, value.items)):
            return None
        dims = tuple(item for item in value.items if item is not None)
        if all(isinstance(dim, int) for dim in dims):
            return [self.constant(np.reshape(np.array(dims), value.type.extents), value.kind)]
        if value.kind is not Kind.INT64:
            return None
        return [self.vector(dims) if value.rank else self.scalar(dims[0])]

    def offer_extents(self, value: Value) -> None:
        """Lets `vector` and `scalar` read those of its extents that have no home yet."""
        while node := value.made_by("TRANSPOSE"):  # Reading it would keep the transposition alive.
            if node.source.known_dims is None:
                break
            value = node.source
        for axis, dim in enumerate(value.known_dims or ()):
            if isinstance(dim, Unknown):
                self._homes.setdefault(dim, (value, axis))

    def can_read(self, dim: Dim | None) -> bool:
        return isinstance(dim, int) or dim in self._homes

    def scalar(self, dim: Dim) -> Value:
        if isinstance(dim, int):
            return self.constant(dim)
        home, axis = self._homes[dim]
        return self._unfolded("GATHER", self._unfolded("SHAPE", home), self.constant(axis))

    def vector(self, dims: Sequence[Dim]) -> Value:
        homes = [self._homes[dim][0] for dim in dims if isinstance(dim, Unknown)]
        if not homes:
            return self.constant(dims)
        if set(dims) <= set(homes[0].dims):
            whole, axes = self._unfolded("SHAPE", homes[0]), [homes[0].dims.index(dim) for dim in dims]
            return (
                whole
                if tuple(dims) == homes[0].dims
                else self._unfolded("GATHER", whole, self.constant(axes))
            )
        return self._unfolded("CONCATENATION", *(self.vector([dim]) for dim in dims), axis=0)

    def _unfolded(self, kind: str, *inputs: Value, **attrs: Any) -> Value:
        return self.add(Node(kind, inputs, attrs, (_as_type(Kind.INT64),), self.origin), fold=False)[0]

    def finish(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        """The graph of what the outputs depend on. The builder lets go of all the rest."""
        needed, kept = set(outputs), []
        for node, results in reversed(self._nodes.items()):
            if not needed.isdisjoint(results):
                needed.update(node.operands, node.parameters)
                kept.append((node, results))
        indices: dict[Value, int] = {}

        def index(value: Value) -> int:
            return indices.setdefault(value, len(indices))

        def operation(node: Node, results: list[Value]) -> Operation:
            reads = tuple(None if value is None else index(value) for value in node.inputs)
            late = {
                name: FromTensor(index(each)) for name, each in node.attrs.items() if isinstance(each, Value)
            }
            return Operation(
                node.kind, reads, tuple(map(index, results)), {**node.attrs, **late}, node.origin
            )

        given = tuple(map(index, inputs))
        operations = tuple(operation(*each) for each in reversed(kept))
        taken = tuple(map(index, outputs))
        self._nodes, self._known, self._homes = {}, {}, {}
        tensors = tuple(Tensor(value.type, value.name, _frozen(value.array)) for value in indices)
        return Graph(tensors, operations, given, taken)


def _as_type(like: Kind | TensorType) -> TensorType:
    return like if isinstance(like, TensorType) else TensorType(like, None)


def _settled(node: Node) -> dict[str, Any]:
    """The attributes with constants as plain numbers, and without those at their defaults."""
    signature, attrs = signature_of(node.kind), {}
    for name, value in node.attrs.items():
        if isinstance(value, Value) and value.array is not None:
            value = attribute_value(signature, name, value.array)
        value = tuple(value) if isinstance(value, list | range) else value
        if value is not None and value != signature.defaults.get(name):
            attrs[name] = value
    return attrs


def _frozen(array: Array | None) -> Array | None:
    """A spilled one stays the view that it is, of weights that were transposed, say."""
    if array is not None:
        array = array if is_spilled(array) else np.require(array, requirements=["C", "A"])
        array.flags.writeable = False
    return array
