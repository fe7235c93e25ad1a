"""Makes a trace: works out each shape in terms of symbols, and folds the arithmetic on shapes."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnsched.core.errors import BadDataError, concerning
from nnsched.graph.graph import FromTensor, Graph, Operation, Tensor
from nnsched.graph.sizes import LARGEST, Algebra, Size, agree, all_same, is_fixed, same, symbols_of
from nnsched.graph.structure import check_size
from nnsched.graph.types import Array, Extents, Kind, Shape, TensorType, is_known
from nnsched.ops.calls import attribute_value, check_call, make_call, output_types
from nnsched.ops.contents import (
    followed,
    followed_in_floats,
    follows_sizes,
    may_hold_sizes,
    objects,
    whole_contents,
)
from nnsched.ops.inference import FOLDING_GROWTH, SMALL, is_worth_folding
from nnsched.ops.parameters import deciding_shapes, size_parameters
from nnsched.ops.reference import run_call
from nnsched.ops.registry import signature_of
from nnsched.ops.signature import Call
from nnsched.ops.trace import (
    Body,
    Branch,
    Loop,
    Piece,
    Place,
    Read,
    Readings,
    SizeTensor,
    Stage,
    Stop,
    Trace,
    Unsized,
)

SWITCH: Place = "switch"
"""Where the first input that is an IF's condition is read. A trace with open shapes follows one arm only.

A merged decoder, which has one arm for its prompt and one for later tokens, is then as fast as a split one.
"""

_GUESS = 48
"""The hint for a size that depends on data, until a run has shown one."""


class _Unknown(Exception):
    """The rank of a tensor is unknown, or differs between two ways to it."""


class Tracer:
    """Makes one trace. `pause` is called before each operation, and may raise to give up.

    `readings` are what a run has shown of the sizes that depend on data. The IFs and WHILEs in `opaque`
    are not entered, but treated as any operation whose results have unknown shapes.
    """

    def __init__(
        self,
        algebra: Algebra,
        readings: Readings | None = None,
        opaque: Container[Operation] = (),
        pause: Callable[[], None] = lambda: None,
    ) -> None:
        self.algebra, self._readings, self._opaque, self._pause = algebra, readings or {}, opaque, pause
        self.tensors: list[Tensor] = []
        self._stages: list[Stage] = [Piece()]
        self._contents: dict[int, Array] = {}
        """For the tensors that have been read, or whose elements are sizes."""
        self._taken: dict[Place, tuple[int, ...]] = {}
        self._examples: Mapping[int | None, Array | None] = {}
        self._switches: Container[int | None] = ()
        self._allowance = 0

    def trace(
        self,
        graph: Graph,
        shapes: Sequence[Shape],
        values: Mapping[int, Array],
        examples: Sequence[Array | None] = (),
    ) -> Trace:
        """A shape of None is that of an omitted input. `values` fixes some inputs, by their position.

        `examples` of the inputs give the hints, where an input's elements turn out to be sizes.
        """
        inputs = self.inputs(graph, shapes, values)
        self._examples = dict(zip(inputs, examples, strict=False))
        self._switches = () if all(is_fixed(*shape or ()) for shape in shapes) else inputs
        main = self._body(graph, inputs, is_main=True)
        return Trace(self.tensors, tuple(-1 if each is None else each for each in inputs), main, self._taken)

    def inputs(self, graph: Graph, shapes: Sequence[Shape], values: Mapping[int, Array]) -> list[int | None]:
        inputs: list[int | None] = []
        for at, (index, shape) in enumerate(zip(graph.inputs, shapes, strict=True)):
            tensor = graph.tensors[index]
            with concerning(graph.describe(index)):
                check_size(type_ := tensor.type.with_shape(shape))
            inputs.append(None if shape is None else self._add(Tensor(type_, tensor.name, values.get(at))))
        return inputs

    def known_types(self, graph: Graph, inputs: Sequence[int | None]) -> dict[int, TensorType]:
        """The types of those of the graph's tensors whose shapes follow from the inputs' alone."""
        scope = self._scope(graph, inputs)
        for operation in graph.operations:
            if all(index in scope for index in operation.reads):
                with concerning(operation.origin):
                    (self._infer_control if operation.subgraphs else self._infer)(graph, operation, scope)
        return {index: self._type(own) for index, own in scope.items() if own is not None}

    def _infer_control(self, graph: Graph, operation: Operation, scope: dict[int, int | None]) -> None:
        """An IF's outputs are known where its arms agree, and a WHILE's if its body changes no shape."""

        def results(name: str, inputs: Sequence[int | None]) -> list[TensorType | None]:
            body, aliases = operation.attrs[name], dict(self.algebra.aliases)
            try:
                return list(map(self.known_types(body, inputs).get, body.outputs))
            except BadDataError:  # That is an error only if it runs.
                return [None] * len(body.outputs)
            finally:
                self.algebra.aliases = aliases

        operands = [None if index is None else scope[index] for index in operation.inputs]
        if operation.kind == "IF":
            first, second = results("then_branch", operands[1:]), results("else_branch", operands[1:])
        else:
            first, second = (
                results("body", operands),
                [None if at is None else self._type(at) for at in operands],
            )
        pairs = zip(first, second, strict=False)
        types = [
            a if a and b and a.rank == b.rank and all(map(agree, a.extents, b.extents)) else None
            for a, b in pairs
        ]
        if operation.kind == "IF" or None not in types:
            found = zip(operation.outputs, types, strict=False)
            scope.update((index, self._add(Tensor(type_))) for index, type_ in found if type_)

    def _add(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _type(self, index: int) -> TensorType:
        return self.tensors[index].type

    def _scope(self, graph: Graph, inputs: Sequence[int | None]) -> dict[int, int | None]:
        """From the graph's own indices to those of the trace, with None for a tensor that is omitted."""
        scope = dict(zip(graph.inputs, inputs, strict=True))
        for index, tensor in enumerate(graph.tensors):
            if tensor.value is not None and index not in scope:
                scope[index] = self._add(tensor)
                self._allowance += FOLDING_GROWTH * tensor.value.size
        return scope

    def _then(self, stage: Stage | None) -> None:
        """Ends the present piece, with the guards and the simplest extents that are known by now."""
        piece = self._stages[-1]
        assert isinstance(piece, Piece)
        piece.guards += self.algebra.take_guards()
        self._stages += [] if stage is None else [stage] if isinstance(stage, Stop) else [stage, Piece()]

    def _body(self, graph: Graph, inputs: Sequence[int | None], *, is_main: bool = False) -> Body:
        if not is_main:
            self._then(None)
            self._switches = ()  # Inputs are read before anything runs, so not from within an arm or a loop.
        outer = self._stages, dict(self._contents), dict(self.algebra.aliases)
        stages = self._stages = [Piece()]
        outputs = None
        try:
            outputs = self._walk(graph, inputs)
            self._then(None)
        except BadDataError as error:
            if is_main and len(stages) == 1:
                raise
            self._then(Stop(error))  # It is an error only if a run comes here, and with these sizes.
        except _Unknown:
            self._then(Stop(None))
        if not is_main:
            self._stages, self._contents, self.algebra.aliases = outer
        return Body(stages, outputs)

    def _walk(self, graph: Graph, inputs: Sequence[int | None]) -> tuple[int, ...]:
        scope, wanted = self._scope(graph, inputs), deciding_shapes(graph)
        for operation in graph.operations:
            self._pause()
            with concerning(operation.origin):
                if operation.subgraphs:
                    self._control(graph, operation, scope)
                    continue
                for index in self._to_read(graph, operation, scope, wanted):
                    self._read(scope[index], (operation, index))
                if not self._infer(graph, operation, scope):
                    self._unsized(graph, operation, scope)
                elif (
                    len(operation.outputs) == 1
                    and operation.outputs[0] in wanted
                    and follows_sizes(operation.kind)
                ):
                    self._follow_floats(graph, operation, scope)
        for index in graph.outputs:
            if scope[index] is None:
                raise BadDataError(f"{graph.describe(index)} is an output, so it cannot be omitted")
        return tuple(own for index in graph.outputs if (own := scope[index]) is not None)

    def _contents_of(self, index: int | None) -> Array | None:
        if index is not None and index not in self._contents and may_hold_sizes(self._type(index)):
            value = self.tensors[index].value
            return None if value is None else objects(list(map(int, value.flat)), value.shape)
        return None if index is None else self._contents.get(index)

    def _follow_floats(self, graph: Graph, original: Operation, scope: Mapping[int, int | None]) -> None:
        """The operation still runs, but what it will give is known, should that become an attribute."""
        (operation, call), (result, *_) = (
            self._resolved(graph, original, scope),
            _present(scope, original.outputs),
        )
        operands = [
            self._contents_of(index)
            if (value := self.tensors[index].value) is None
            else whole_contents(value)
            for index in operation.reads
        ]
        known = [each for each in operands if each is not None]
        if len(known) == len(operands) and self.tensors[result].value is None:
            call = replace(call, outputs=(self._type(result),))
            if (contents := followed_in_floats(operation.kind, call, known)) is not None:
                self._contents[result] = contents

    def _to_read(
        self, graph: Graph, operation: Operation, scope: Mapping[int, int | None], wanted: Container[int]
    ) -> list[int]:
        """Sizes are read as near to their source as may be, so that what is fixed about them stays so."""
        reads = size_parameters(operation)
        if operation.outputs[0] in wanted and follows_sizes(operation.kind):
            operands = [own for index in operation.reads if (own := scope[index]) is not None]
            if all(may_hold_sizes(self._type(own)) for own in operands):
                reads = list(operation.reads)
        return [
            index
            for index in dict.fromkeys(reads)
            if (own := scope[index]) is not None
            and may_hold_sizes(self._type(own))
            and self._contents_of(own) is None
        ]

    def _hints(self, place: Place, count: int, guess: int = _GUESS) -> tuple[int, ...]:
        hints = self._readings.get(place)
        self._taken[place] = hints = hints if hints is not None and len(hints) == count else (guess,) * count
        return hints

    def _read(self, index: Any, place: Place) -> None:
        type_ = self._type(index)
        low, high = (0, 1) if type_.kind is Kind.BOOL else (-LARGEST, LARGEST)
        hints = self._hints(place, type_.size, min(_GUESS, high))
        if (example := self._examples.get(index)) is not None:
            hints = sizes_in(example)
        symbols = tuple(self.algebra.symbol(hint, low, high) for hint in hints)
        self._then(Read(index, symbols, place))
        self._contents[index] = objects(symbols, type_.extents)

    def _resolved(
        self, graph: Graph, operation: Operation, scope: Mapping[int, int | None]
    ) -> tuple[Operation, Call]:
        """The operation on the trace's tensors, with all the attributes that are known by now."""
        signature, attrs = signature_of(operation.kind), {}
        for name, value in operation.attrs.items():
            if not isinstance(value, FromTensor):
                attrs[name] = value
            elif (own := scope[value.index]) is not None:
                known = self.tensors[own].value
                if known is None and (
                    name in signature.size_attrs or isinstance(self.tensors[own], SizeTensor)
                ):
                    known = self._contents.get(own)
                    if known is not None and name not in signature.size_attrs:
                        known = np.array(list(map(int, known.flat))).reshape(known.shape)
                attrs[name] = FromTensor(own) if known is None else attribute_value(signature, name, known)
        inputs = tuple(None if index is None else scope[index] for index in operation.inputs)
        types = [None if index is None else self._type(index) for index in inputs]
        call = make_call(signature, types, graph.types(operation.outputs), attrs)
        if operation.parameters or None in inputs:
            check_call(signature, call)
        return replace(operation, inputs=inputs, attrs=attrs), call

    def _infer(self, graph: Graph, original: Operation, scope: dict[int, int | None]) -> bool:
        """Folds the operation or adds it to the piece, unless the shapes of its outputs depend on data."""
        operation, call = self._resolved(graph, original, scope)
        if operation.parameters:
            return False
        types = output_types(signature_of(operation.kind), call)
        if not all(type_.is_static for type_ in types):
            return False
        types = tuple(type_.with_shape(tuple(map(self.algebra.simplest, type_.extents))) for type_ in types)
        results = self._folded(operation, replace(call, outputs=types))
        for at, (index, type_) in enumerate(zip(original.outputs, types, strict=True)):
            scope[index] = self._tensor(type_, graph.tensors[index].name, results and results[at])
        if results is None:
            self._append(replace(operation, outputs=_present(scope, original.outputs)))
        return True

    def _append(self, operation: Operation) -> None:
        piece = self._stages[-1]
        assert isinstance(piece, Piece)
        piece.operations.append(operation)

    def _tensor(self, type_: TensorType, name: str, contents: Any) -> int:
        if contents is None:
            return self._add(Tensor(type_, name))
        if contents.dtype == object and not is_fixed(*contents.flat):
            self._contents[len(self.tensors)] = contents
            return self._add(SizeTensor(type_, name, sizes=contents))
        value = np.array(contents, type_.dtype, order="C")
        value.flags.writeable = False
        return self._add(Tensor(type_, name, value))

    def _folded(self, operation: Operation, call: Call) -> list[Array] | None:
        signature, operands = signature_of(operation.kind), operation.reads
        if operation.kind == "SHAPE":
            return [objects(call.shape(), call.output.extents)]
        if signature.is_random or has_sizes(call.attrs.values(), call.outputs):
            return None
        read = 0 if signature.reads_only_shapes else sum(self._type(index).size for index in operands)
        written = sum(type_.size for type_ in call.outputs)
        if signature.reads_only_shapes or all(self.tensors[index].value is not None for index in operands):
            if not is_worth_folding(read, written, self._allowance):
                return None
            self._allowance -= written if written > SMALL else 0
            values = [None if index is None else self.tensors[index].value for index in operation.inputs]
            return run_call(signature, call, values)
        if follows_sizes(operation.kind) and all(map(may_hold_sizes, call.outputs)):
            contents = [each for index in operands if (each := self._contents_of(index)) is not None]
            return followed(operation.kind, call, contents) if len(contents) == len(operands) else None
        return None

    def _unsized(self, graph: Graph, original: Operation, scope: dict[int, int | None]) -> None:
        operation, call = self._resolved(graph, original, scope)
        known: Sequence[Shape] = [None] * len(call.outputs)
        if not operation.parameters and not operation.subgraphs:
            known = signature_of(operation.kind).shapes(call)
        symbols: list[int] = []
        for at, (index, shape) in enumerate(zip(original.outputs, known, strict=True)):
            tensor, seen = graph.tensors[index], self._readings.get((original, at))
            rank = len(seen) if seen is not None else tensor.type.rank if shape is None else len(shape)
            if rank is not None:
                pairs = zip(shape or (None,) * rank, self._hints((original, at), rank), strict=True)
                shape = tuple(self.algebra.symbol(hint) if n is None else n for n, hint in pairs)
                fresh = zip(shape, known[at] or (None,) * rank, strict=True)
                symbols += [extent for extent, given in fresh if given is None and extent is not None]
            scope[index] = self._add(Tensor(tensor.type.with_shape(shape), tensor.name))
        outputs = _present(scope, original.outputs)
        self._then(Unsized(replace(operation, outputs=outputs), tuple(symbols), original))
        if not all(self._type(index).is_static for index in outputs):
            raise _Unknown

    def _control(self, graph: Graph, operation: Operation, scope: dict[int, int | None]) -> None:
        operands = [None if index is None else scope[index] for index in operation.inputs]
        before, outputs = len(self._stages), None
        if operation not in self._opaque and None not in operands:
            inputs = [each for each in operands if each is not None]
            outputs = (self._branch if operation.kind == "IF" else self._loop)(operation, inputs)
        if outputs is None:
            assert len(self._stages) == before
            self._unsized(graph, operation, scope)
        else:
            scope.update(zip(operation.outputs, outputs, strict=False))

    def _branch(self, operation: Operation, operands: Sequence[int]) -> Sequence[int] | None:
        (condition, *inputs), graphs = (
            operands,
            (operation.attrs["then_branch"], operation.attrs["else_branch"]),
        )
        _require_single(self._type(condition))
        is_switch = condition in self._switches and may_hold_sizes(self._type(condition))
        if is_switch and self._contents_of(condition) is None:
            self._switches = ()
            self._read(condition, SWITCH)
        if (truth := self._contents_of(condition)) is not None:
            return self._walk(graphs[not truth.item()], inputs)
        first, second = (self._body(each, inputs) for each in graphs)
        known, ends = (
            len(self.algebra.atoms),
            [arm.outputs for arm in (first, second) if arm.outputs is not None],
        )
        columns = [list(map(self._type, column)) for column in zip(*ends, strict=True)]
        if any(column[0].rank != column[-1].rank for column in columns):
            return None
        types = [
            column[0].with_shape(self._either(column[0].extents, column[-1].extents)) for column in columns
        ]
        if len(ends) == 1:  # Its extents may be made of symbols that only it has.
            types = [
                each.with_shape(self._either(each.extents, [n if is_fixed(n) else -1 for n in each.extents]))
                for each in types
            ]
        outputs = tuple(self._add(Tensor(type_)) for type_ in types)
        self._then(Branch(condition, (first, second), outputs, _symbols_since(known, types), operation))
        if not ends:
            raise _Unknown
        return outputs

    def _either(self, first: Sequence[int], second: Sequence[int]) -> Extents:
        return tuple(a if same(a, b) else self._open(a) for a, b in zip(first, second, strict=True))

    def _open(self, like: int) -> int:
        return self.algebra.symbol(like.hint if isinstance(like, Size) else like)

    def _loop(self, operation: Operation, operands: Sequence[int]) -> Sequence[int] | None:
        """Traces the body until it keeps all that is assumed about the shapes that it carries."""
        graph, appended = _with_appended_rows(operation.attrs["body"])
        initial, others = operands[: len(graph.outputs)], operands[len(graph.outputs) :]
        known, shapes = len(self.algebra.atoms), [self._type(index).extents for index in initial]
        for at in appended:
            shapes[at] = self._open(shapes[at][0] if shapes[at] else 0), *shapes[at][1:]
        fresh = {id(shapes[at][0]) for at in appended}
        while True:
            carried = [
                self._add(Tensor(self._type(each).with_shape(shape)))
                for each, shape in zip(initial, shapes, strict=True)
            ]
            body, settled = self._body(graph, [*carried, *others]), True
            for at, index in enumerate(body.outputs or ()):
                result = self._type(index).extents
                if len(result) != len(shapes[at]) or (
                    at in appended and not all_same(result[1:], shapes[at][1:])
                ):
                    return None
                kept = [same(a, b) or id(a) in fresh for a, b in zip(shapes[at], result, strict=True)]
                shapes[at] = tuple(
                    n if stays else self._open(n) for n, stays in zip(shapes[at], kept, strict=True)
                )
                fresh.update(id(n) for n, stays in zip(shapes[at], kept, strict=True) if not stays)
                settled = settled and all(kept)
            if settled:
                break
        condition = self._body(operation.attrs["condition"], [*carried, *others])
        if condition.outputs and not same(self._type(condition.outputs[0]).size, 1):
            return None
        symbols = _symbols_since(known, list(map(self._type, carried)))
        self._then(Loop(tuple(initial), tuple(carried), condition, body, symbols, appended, operation))
        return carried


def sizes_in(array: Array) -> tuple[int, ...]:
    """The elements of a tensor that is read. Exporters write the largest integer for "no limit"."""
    return tuple([max(-LARGEST, min(int(each), LARGEST)) for each in array.ravel().tolist()])


def has_sizes(attrs: Any, types: Sequence[TensorType | None]) -> bool:
    """Whether any of the attributes' values, or of the extents, is a `Size`."""
    if any(type_ and not is_fixed(*(type_.shape or ())) for type_ in types):
        return True
    return any(type(each) is Size or (type(each) is tuple and has_sizes(each, ())) for each in attrs)


def _symbols_since(first: int, types: Sequence[TensorType]) -> Extents:
    """The extents that are symbols of this number or a later one."""
    return tuple(n for type_ in types for n in type_.extents if max(symbols_of(n), default=-1) >= first)


def _present(scope: Mapping[int, int | None], indices: Sequence[int]) -> tuple[int, ...]:
    return tuple(own for index in indices if (own := scope[index]) is not None)


def _require_single(condition: TensorType) -> None:
    if not is_known(condition.shape) or condition.size != 1:
        raise BadDataError(f"the condition must be one boolean, not {condition}")


def _with_appended_rows(body: Graph) -> tuple[Graph, set[int]]:
    """Where a loop's body only joins rows to what it carries, gives just those rows, and the positions.

    The rows can then be added in place. Copying the whole pile in each round would take quadratic time.
    """
    uses, writers, outputs = (
        body.uses(),
        {each.outputs[0]: each for each in body.operations},
        list(body.outputs),
    )
    appended = set()
    for at, index in enumerate(body.outputs):
        join = writers.get(index)
        if join and join.kind == "CONCATENATION" and join.attrs.get("axis") == 0 and len(join.reads) == 2:
            alike = len({type_.quantization for type_ in body.types((*join.reads, index))}) == 1
            if alike and join.reads[0] == body.inputs[at] and uses[index] == uses[body.inputs[at]] == 1:
                outputs[at] = join.reads[1]
                appended.add(at)
    joins = {writers[body.outputs[at]] for at in appended}
    operations = tuple(each for each in body.operations if each not in joins)
    return replace(body, operations=operations, outputs=tuple(outputs)), appended
