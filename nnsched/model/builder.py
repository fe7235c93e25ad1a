"""Builds a model in code, one checked operation at a time."""

import difflib
import keyword
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nnsched.core.errors import BadDataError, concerning, require
from nnsched.graph.graph import FromTensor, Graph, Operation, Origin, Tensor
from nnsched.graph.types import Shape, TensorType
from nnsched.model import literals
from nnsched.model.literals import KindLike
from nnsched.model.model import Model
from nnsched.model.outputs import WISHES, infer_outputs, kind_at
from nnsched.ops.calls import attribute_value, make_call
from nnsched.ops.inference import checked
from nnsched.ops.registry import signature_of, signatures
from nnsched.ops.signature import REQUIRED, Param, Signature


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """A tensor of a model that is being built."""

    builder: "ModelBuilder"
    index: int
    type: TensorType

    @property
    def shape(self) -> Shape:
        """None if only `compile` or a run will tell."""
        return self.type.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type.dtype

    def __repr__(self) -> str:
        return f"<Value {self.type}>"


class UnknownOperationError(BadDataError, AttributeError):
    pass


class ModelBuilder:
    """Each operation is a method, under NNAPI's name in lower case (`if_` and `while_` for the keywords).

        b = ModelBuilder()
        x = b.input("x", (1, 8, 8, 3))
        y = b.conv_2d(x, weights, bias, padding="same", stride=2, activation="relu6")
        model = b.build(b.add(y, 1))

    Inputs go by position or name: values of this builder, or arrays and numbers, which are copied.
    An operation that takes any number of them also takes them in one list.
    Attributes go by name: numbers, lists, sub-models, or values that supply them at run time. One
    number, or a pair of height and width, sets two attributes such as `stride_h` and `stride_w`.
    An operation's `__doc__` names its inputs and attributes.

    Outputs' shapes and types are inferred. `dtype`, `scale` and `zero_point` choose otherwise, for all
    outputs or in a list for each, and `outputs` chooses their number. Several come as a tuple.
    """

    def __init__(self, name: str = "model", *, relaxed: bool = False) -> None:
        """A relaxed model lets devices compute float32 with the range and precision of float16."""
        require(isinstance(name, str) and name, f"a model needs a name, not {name!r}")
        self._name, self._relaxed = name, relaxed
        self._tensors: list[Tensor] = []
        self._operations: list[Operation] = []
        self._inputs: dict[str, int] = {}
        """By index, since a value refers to its builder, and a cycle would keep the weights alive."""

    def input(
        self,
        name: str,
        shape: Sequence[int | None] | None,
        dtype: KindLike = "float32",
        *,
        scale: float = 0.0,
        zero_point: int = 0,
    ) -> Value:
        """An extent of None may differ from run to run. A scale makes an integer type quantised."""
        require(isinstance(name, str) and name, f"an input needs a name, not {name!r}")
        with concerning(f"input {name!r}"):
            require(name not in self._inputs, "another input has that name")
            type_ = literals.type_from(dtype, literals.shape_from(shape), scale, zero_point)
        self._inputs[name] = len(self._tensors)
        return self._add(Tensor(type_, name))

    def constant(
        self,
        value: ArrayLike,
        dtype: KindLike | None = None,
        *,
        scale: ArrayLike = 0.0,
        zero_point: int = 0,
        axis: int = 0,
    ) -> Value:
        """With a scale, or one for each index along `axis`, real numbers are quantised to `dtype`."""
        require(isinstance(axis, int | np.integer), f"axis must be an integer, not {axis!r}")
        array = literals.array_from(value)
        dtype = literals.possible_kinds(array)[0] if dtype is None else dtype
        type_ = literals.type_from(dtype, array.shape, scale, zero_point, int(axis))
        return self._add(Tensor(type_, value=literals.stored_as(array, type_)))

    def build(self, *outputs: Value, **named_outputs: Value) -> Model:
        """The model that computes these outputs, without the operations that they do not need."""
        require(outputs or named_outputs, "a model needs at least one output")
        gathered = any(isinstance(each, list | tuple | dict) for each in (*outputs, *named_outputs.values()))
        require(not gathered, "give the outputs one by one, as in build(*values) or build(**by_name)")
        tensors = list(self._tensors)
        indices = tuple(self._index(value) for value in (*outputs, *named_outputs.values()))
        for name, value in named_outputs.items():
            known = tensors[value.index].name
            require(known in ("", name), f"output {name!r} is already called {known!r}")
            require(known or name not in self._inputs, f"output {name!r} has the name of an input")
            tensors[value.index] = replace(tensors[value.index], name=name)
        for position, index in enumerate(indices):
            if not tensors[index].name:
                name = f"output_{position}"
                taken = name in self._inputs or name in named_outputs
                require(not taken, f"output {position} needs a name of its own, since {name!r} is taken")
                tensors[index] = replace(tensors[index], name=name)
        inputs = tuple(self._inputs.values())
        graph = Graph(tuple(tensors), tuple(self._operations), inputs, indices, self._name, self._relaxed)
        free_axes = tuple(
            frozenset(axis for axis, extent in enumerate(type_.shape or ()) if extent is None)
            for type_ in graph.types(inputs)
        )
        return Model(checked(graph.pruned()), self._name, free_axes=free_axes)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        kind = name.removesuffix("_").upper()
        if kind not in signatures():
            close = _ELSEWHERE.get(name) or next(iter(difflib.get_close_matches(name, _methods(), n=1)), "")
            hint = f"; did you mean {close}?" if close else ""
            raise UnknownOperationError(f"there is no operation called {name!r}{hint}")
        method = partial(self._apply, signature_of(kind))
        method.__doc__ = _usage(signature_of(kind))
        return method

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_methods()]

    def _apply(self, signature: Signature, /, *given: object, **named: object) -> Value | tuple[Value, ...]:
        origin = Origin(len(self._operations), signature.name)
        with concerning(origin):
            own = {*signature.input_names, *signature.attrs}
            wishes = {key: named.pop(key) for key in WISHES if key in named and key not in own}
            inputs = self._operands(signature, _in_order(signature, given, named))
            attrs = {
                name: self._attribute(signature, name, value)
                for name, value in _spelt_out(signature, named).items()
                if name not in signature.input_names
            }
            call = make_call(signature, [value.type if value else None for value in inputs], (), attrs)
            types = infer_outputs(signature, call, wishes)
        outputs = tuple(self._add(Tensor(type_)) for type_ in types)
        reads = tuple(None if value is None else value.index for value in inputs)
        writes = tuple(value.index for value in outputs)
        self._operations.append(Operation(signature.name, reads, writes, attrs, origin))
        return outputs[0] if len(outputs) == 1 else outputs

    def _operands(self, signature: Signature, given: Sequence[Any]) -> list[Value | None]:
        """Constants take the kinds of the first row of the signature that suits all the inputs."""
        options = {
            at: (self._tensors[self._index(each)].type.kind,)
            if isinstance(each, Value)
            else literals.possible_kinds(each)
            for at, each in enumerate(given)
            if each is not None
        }
        rows = ({at: kind_at(row.inputs, at) for at in options} for row in signature.types if row.inputs)
        fitting = [row for row in rows if all(row[at] in kinds for at, kinds in options.items())]
        kinds = min(
            fitting,
            key=lambda row: sum(options[at].index(kind) for at, kind in row.items()),
            default={at: kinds[0] for at, kinds in options.items()},
        )
        return [
            each if each is None or isinstance(each, Value) else self.constant(each, kinds[at])
            for at, each in enumerate(given)
        ]

    def _attribute(self, signature: Signature, name: str, value: object) -> Any:
        if name not in signature.attrs:
            return value  # check_call names it, and lists those that exist.
        param = signature.attrs[name].param
        if isinstance(value, Model):
            require(not value.state, f"{name} cannot be a model with variable tensors")
            return value.graph
        if not isinstance(value, Value):
            return literals.attribute_from(name, param, value)
        tensor = self._tensors[self._index(value)]
        single = param is Param.INTS or not tensor.type.is_static or tensor.type.size == 1
        suits = single and not tensor.type.kind.is_quantized and tensor.type.dtype.kind in _SUPPLIERS[param]
        require(suits, f"{name} must be {param.value}, which {tensor.type} cannot supply")
        return (
            FromTensor(value.index)
            if tensor.value is None
            else attribute_value(signature, name, tensor.value)
        )

    def _add(self, tensor: Tensor) -> Value:
        self._tensors.append(tensor)
        return Value(self, len(self._tensors) - 1, tensor.type)

    def _index(self, value: Value) -> int:
        require(isinstance(value, Value), f"expected a value of this builder, not {type(value).__name__}")
        require(value.builder is self, "this value belongs to another builder")
        return value.index


_SUPPLIERS = {
    Param.INT: "iu",
    Param.INTS: "iu",
    Param.FLOAT: "f",
    Param.NUMBER: "iuf",
    Param.BOOL: "b",
    Param.GRAPH: "",
}
"""The numpy kinds of the tensors that can supply an attribute."""

_ELSEWHERE = {
    "concat": "concatenation",
    "dense": "fully_connected",
    "linear": "fully_connected",
    "matmul": "batch_matmul",
    "sigmoid": "logistic",
    "stack": "pack",
    "sum": "reduce_sum",
}
"""NNAPI's names for what other libraries call otherwise."""


def _method(kind: str) -> str:
    return kind.lower() + "_" * keyword.iskeyword(kind.lower())


def _methods() -> list[str]:
    return list(map(_method, signatures()))


def _usage(signature: Signature) -> str:
    def spelt(name: str, default: object) -> str:
        shown = default.name.lower() if isinstance(default, Enum) else default
        return name if default is REQUIRED else f"{name}={shown!r}"

    parts = [spelt(name, None if name in signature.optional else REQUIRED) for name in signature.input_names]
    if signature.is_variadic:
        parts[-1] = f"*{parts[-1]}"
    elif signature.attrs:
        parts.append("*")
    parts += [spelt(name, attr.default) for name, attr in signature.attrs.items()]
    return f"{_method(signature.name)}({', '.join(parts)})"


def _in_order(signature: Signature, given: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    names = signature.input_names
    if len(given) > len(names) and not signature.is_variadic:
        raise BadDataError(f"it got {len(given)} inputs, and all else goes by name: {_usage(signature)}")
    for name in named.keys() & names[: len(given)]:
        raise BadDataError(f"{name} is given twice")
    rest: list[Any] = [named.get(name) for name in names[len(given) :]]
    inputs = [*given, *(rest[:-1] if rest and signature.is_variadic and rest[-1] is None else rest)]
    if signature.is_variadic and len(inputs) == len(names) and _lists(inputs[-1], Value, np.ndarray):
        inputs[-1:] = inputs[-1]
    if any(_lists(each, Value) for each in inputs):
        raise BadDataError(f"each input is one tensor, not a list of them: {_usage(signature)}")
    return inputs


def _lists(given: object, *types: type) -> bool:
    """A list of numbers, or of lists of them, is one constant instead."""
    return isinstance(given, list | tuple) and any(isinstance(each, types) for each in given)


def _spelt_out(signature: Signature, named: Mapping[str, object]) -> dict[str, object]:
    """With `stride`, say, replaced by `stride_h` and `stride_w`."""
    spelt = dict(named)
    for name, value in named.items():
        pair = f"{name}_h", f"{name}_w"
        if name not in signature.attrs and all(half in signature.attrs for half in pair):
            halves = value if isinstance(value, tuple | list) else (value, value)
            require(len(halves) == 2, f"{name} is one number, or a height and a width, not {value!r}")
            require(named.keys().isdisjoint(pair), f"give either {name} or {' and '.join(pair)}")
            del spelt[name]
            spelt.update(zip(pair, halves, strict=True))
    return spelt
