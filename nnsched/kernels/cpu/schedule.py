"""Lowers a trace to a schedule: as few native segments as may be, and what Python must do between them.

Python reads the extents that depend on data, runs the operations that have no kernel, and leads any IF or
WHILE whose shapes change. One that keeps its shapes lies within a segment.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from nnsched.graph.graph import Graph, Operation
from nnsched.graph.sizes import Algebra, all_same
from nnsched.kernels.cpu.context import Context
from nnsched.kernels.cpu.lowering import is_native, lower, prepared
from nnsched.kernels.cpu.template import Template
from nnsched.kernels.lowering.sites import site_of
from nnsched.ops.trace import Body, Branch, Loop, Piece, Read, SizeTensor, Stage, Stop, Trace, Unsized


@dataclass(frozen=True, eq=False)
class Segment:
    template: Template
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Stretch:
    """Operations whose shapes are all known at its start. Its parts name the tensors of its own graph."""

    graph: Graph
    parts: tuple[Segment | Operation, ...]
    """An operation by itself runs by its numpy definition. The first is a segment, which has the guards."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Control:
    stage: Branch | Loop
    blocks: tuple["Block", "Block"]
    """The two arms, or the condition and the body."""


Step = Stretch | Read | Unsized | Control | Stop


@dataclass(frozen=True, eq=False)
class Block:
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    def walk(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for block in step.blocks if isinstance(step, Control) else ():
                yield from block.walk()


@dataclass(frozen=True, eq=False)
class Schedule:
    graph: Graph
    """It has the trace's tensors, inputs and outputs. The operations are in the steps."""
    main: Block
    input_reads: tuple[Read, ...]
    """Those of the graph's own inputs, which are done before anything runs."""

    @property
    def is_complete(self) -> bool:
        return not any(isinstance(step, Stop) for step in self.main.steps)

    @property
    def templates(self) -> list[Template]:
        parts = (part for step in self.main.walk() if isinstance(step, Stretch) for part in step.parts)
        return [part.template for part in parts if isinstance(part, Segment)]

    @property
    def interpreted(self) -> list[Operation]:
        steps = list(self.main.walk())
        parts = [part for step in steps if isinstance(step, Stretch) for part in step.parts]
        unsized = [step.operation for step in steps if isinstance(step, Unsized)]
        return [part for part in parts if isinstance(part, Operation)] + unsized

    @property
    def whole(self) -> Template | None:
        """The one template that takes the graph's inputs to its outputs, if there is such."""
        if len(self.main.steps) != 1 or not isinstance(first := self.main.steps[0], Stretch):
            return None
        takes_all = (
            first.inputs[: len(self.graph.inputs)] == self.graph.inputs
            and first.outputs == self.graph.outputs
        )
        if len(first.parts) > 1 or not takes_all:
            return None
        return first.parts[0].template if isinstance(first.parts[0], Segment) else None


def scheduled(
    graph: Graph, trace: Trace, algebra: Algebra, context: Context, pause: Callable[[], None]
) -> Schedule:
    """`trace` is one of `graph`."""
    outputs = trace.main.outputs or ()
    traced = replace(
        graph,
        tensors=tuple(trace.tensors),
        operations=(),
        inputs=trace.inputs,
        outputs=outputs,
        likely_shapes=(),
    )
    reads = tuple(
        each for each in trace.main.stages if isinstance(each, Read) and each.tensor in trace.inputs
    )
    body = replace(trace.main, stages=[each for each in trace.main.stages if each not in reads])
    return Schedule(
        traced, _Scheduler(traced, algebra, context, pause).block(body, set(), is_main=True), reads
    )


class _Scheduler:
    def __init__(self, graph: Graph, algebra: Algebra, context: Context, pause: Callable[[], None]) -> None:
        self._graph, self._algebra, self._context, self._pause = graph, algebra, context, pause
        self._merged_bodies: dict[Body, list[Stage]] = {}

    def block(self, body: Body, needed: set[int], *, is_main: bool = False) -> Block:
        """Goes backwards, and leaves out what nothing needs. It adds to `needed` all that the block reads."""
        stages, steps = self._merged(body), list[Step]()
        needed.update(body.outputs or ())
        for stage in reversed(stages):
            if isinstance(stage, Piece):
                operations, inputs, outputs = self._cut(stage.operations, needed)
                if is_main and len(stages) == 1 and -1 not in self._graph.inputs:
                    inputs = [
                        *self._graph.inputs,
                        *(each for each in inputs if each not in self._graph.inputs),
                    ]
                    outputs = list(self._graph.outputs)
                elif not (operations or stage.guards):
                    continue
                steps.append(self._stretch(operations, inputs, outputs, stage.guards))
            elif isinstance(stage, Branch | Loop):
                needed.update([stage.condition] if isinstance(stage, Branch) else stage.initial)
                first, second = (self.block(each, needed) for each in _bodies(stage))
                steps.append(Control(stage, (first, second)))
            else:
                needed.update([stage.tensor] if isinstance(stage, Read) else [])
                needed.update(stage.operation.reads if isinstance(stage, Unsized) else [])
                steps.append(stage)
        return Block(tuple(reversed(steps)), body.outputs or ())

    def _cut(
        self, operations: Sequence[Operation], needed: set[int]
    ) -> tuple[list[Operation], list[int], list[int]]:
        """The operations that are needed, what they read from outside, and the results that are needed."""
        outputs = [index for each in operations for index in each.outputs if index in needed]
        kept = []
        for operation in reversed(operations):
            if not needed.isdisjoint(operation.outputs):
                needed.update(operation.reads)
                kept.append(operation)
        return kept[::-1], _read_from_outside(self._graph, kept[::-1], outputs), outputs

    def _merged(self, body: Body) -> list[Stage]:
        """The stages, with each IF and WHILE that can be native as one operation in the piece around it."""
        if body not in self._merged_bodies:
            stages = self._merged_bodies[body] = []
            for stage in body.stages:
                stage = (isinstance(stage, Branch | Loop) and self._as_operation(stage)) or stage
                if isinstance(stage, Piece) and stages and isinstance(last := stages[-1], Piece):
                    stages[-1] = Piece(last.operations + stage.operations, last.guards + stage.guards)
                else:
                    stages.append(stage)
        return self._merged_bodies[body]

    def _as_operation(self, stage: Branch | Loop) -> Piece | None:
        bodies = _bodies(stage)
        pieces = [
            each[0] for each in map(self._merged, bodies) if len(each) == 1 and isinstance(each[0], Piece)
        ]
        if len(pieces) < 2 or not self._keeps_shapes(stage):
            return None
        carried = stage.carried if isinstance(stage, Loop) else ()
        results = [index for body in bodies for index in body.outputs or ()]
        outside = _read_from_outside(
            self._graph, [each for piece in pieces for each in piece.operations], results
        )
        shared = [index for index in outside if index not in carried]
        graphs = [
            prepared(self._graph.extract(piece.operations, (*carried, *shared), body.outputs or ()))
            for piece, body in zip(pieces, bodies, strict=True)
        ]
        native = all(is_native(site_of(graph, each)) for graph in graphs for each in graph.operations)
        guards = [*pieces[0].guards, *pieces[1].guards, *self._algebra.take_guards()]
        if not native:
            return None
        if isinstance(stage, Loop):
            names, inputs, outputs = ("condition", "body"), (*stage.initial, *shared), carried
        else:
            names, inputs, outputs = ("then_branch", "else_branch"), (stage.condition, *shared), stage.outputs
        attrs = dict(zip(names, graphs, strict=True))
        return Piece([replace(stage.source, inputs=inputs, outputs=outputs, attrs=attrs)], guards)

    def _keeps_shapes(self, stage: Branch | Loop) -> bool:
        if isinstance(stage, Loop):
            groups = [stage.initial, stage.carried]
        else:
            groups = [stage.outputs, *(arm.outputs or () for arm in stage.arms)]
        columns = zip(*map(self._graph.types, groups), strict=True)
        return all(all_same(first.extents, each.extents) for first, *others in columns for each in others)

    def _stretch(
        self,
        operations: Sequence[Operation],
        inputs: Sequence[int],
        outputs: Sequence[int],
        guards: Sequence[int],
    ) -> Stretch:
        sizes = [each for each in outputs if isinstance(self._graph.tensors[each], SizeTensor)]
        inputs = tuple(dict.fromkeys([*inputs, *sizes]))
        graph = prepared(self._graph.extract(operations, inputs, outputs))
        self._pause()
        native = [is_native(site_of(graph, operation)) for operation in graph.operations]
        guards = [*guards, *self._algebra.take_guards()]
        if all(native):
            return Stretch(
                graph,
                (self._segment(graph, graph, graph.inputs, graph.outputs, guards),),
                inputs,
                tuple(outputs),
            )
        last_read = {index: at for at, operation in enumerate(graph.operations) for index in operation.reads}
        last_read |= dict.fromkeys(graph.outputs, len(native))
        parts: list[Segment | Operation] = []
        # The first group is a segment even if it is empty, since it has the guards.
        for has_kernels, group in itertools.groupby(range(-1, len(native)), lambda at: at < 0 or native[at]):
            positions = [at for at in group if at >= 0]
            members = [graph.operations[at] for at in positions]
            if not has_kernels:
                parts += members
                continue
            written = (index for operation in members for index in operation.outputs)
            results = [index for index in written if last_read.get(index, 0) > positions[-1]]
            sources = _read_from_outside(graph, members, ())
            part = graph.extract(members, sources, results)
            parts.append(self._segment(graph, part, sources, results, () if parts else guards))
        return Stretch(graph, tuple(parts), inputs, tuple(outputs))

    def _segment(
        self, whole: Graph, part: Graph, inputs: Sequence[int], outputs: Sequence[int], guards: Sequence[int]
    ) -> Segment:
        arguments = tuple(index for index in inputs if not isinstance(whole.tensors[index], SizeTensor))
        return Segment(
            lower(part, self._context, self._algebra, guards, self._pause), arguments, tuple(outputs)
        )


def _bodies(stage: Branch | Loop) -> tuple[Body, Body]:
    return stage.arms if isinstance(stage, Branch) else (stage.condition, stage.body)


def _read_from_outside(graph: Graph, operations: Sequence[Operation], outputs: Sequence[int]) -> list[int]:
    """The tensors, other than constants, that are read or given as outputs but not written."""
    written = {index for operation in operations for index in operation.outputs}
    read = dict.fromkeys([*(index for operation in operations for index in operation.reads), *outputs])
    return [index for index in read if index not in written and graph.tensors[index].value is None]
