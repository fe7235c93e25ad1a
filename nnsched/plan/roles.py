"""Finds every step that may use a tensor's memory, and folds their preferences into one."""

from collections.abc import Sequence
from dataclasses import replace

from nnsched.memory.preference import fold
from nnsched.plan.bodies import arguments_of
from nnsched.plan.partition import Boundary, ControlFlow, Partition, Role, Stage, Step


def with_boundaries(main: Partition, steps: Sequence[Step]) -> Partition:
    """The partition with these steps, which know their preferences, and with the fold over them."""
    main = _with_boundaries(main, steps)
    if len(main.stages) == 1 and isinstance(only := main.stages[0], Step):
        pair = fold([only.preference])  # A simple plan answers with it even where there is no role.
        boundaries = {index: Boundary(each.roles, pair) for index, each in main.boundaries.items()}
        return replace(main, boundaries=boundaries)
    return main


def _with_boundaries(partition: Partition, steps: Sequence[Step]) -> Partition:
    graph = partition.graph
    stages = tuple(_rebuilt(stage, steps) for stage in partition.stages)
    roles: dict[int, set[Role]] = {index: set() for index in (*graph.inputs, *graph.outputs)}
    for stage in stages:
        for index in (*stage.inputs, *stage.outputs):
            roles.setdefault(index, set())
        for index, role in _own_roles(stage) if isinstance(stage, Step) else _inner_roles(stage):
            roles[index].add(role)
    return Partition(graph, stages, {index: _boundary(each, steps) for index, each in roles.items()})


def _rebuilt(stage: Stage, steps: Sequence[Step]) -> Stage:
    if isinstance(stage, Step):
        return steps[stage.index]
    first, second = (_with_boundaries(body, steps) for body in stage.bodies)
    if stage.operation.kind == "WHILE":  # What the body writes, both it and the condition read next.
        boundaries = dict(second.boundaries)
        for position, index in enumerate(second.graph.outputs):
            readers = (role for body in (first, second) for role in _roles(body, body.graph.inputs[position]))
            boundaries[index] = _boundary({*boundaries[index].roles, *readers}, steps)
        second = replace(second, boundaries=boundaries)
    return replace(stage, bodies=(first, second))


def _own_roles(step: Step) -> list[tuple[int, Role]]:
    return [
        *((index, Role(step.index, "input", at)) for at, index in enumerate(step.inputs)),
        *((index, Role(step.index, "output", at)) for at, index in enumerate(step.outputs)),
    ]


def _inner_roles(stage: ControlFlow) -> list[tuple[int, Role]]:
    """Bodies use the outer tensors in place, except that a loop's results are copied out."""
    found = []
    for body in stage.bodies:
        pairs = list(zip(arguments_of(stage.operation), body.graph.inputs, strict=True))
        if stage.operation.kind == "IF":
            pairs += zip(stage.outputs, body.graph.outputs, strict=True)
        found += [(outer, role) for outer, inner in pairs for role in _roles(body, inner)]
    return found


def _roles(partition: Partition, index: int) -> tuple[Role, ...]:
    return partition.boundaries[index].roles


def _boundary(roles: set[Role], steps: Sequence[Step]) -> Boundary:
    return Boundary(tuple(sorted(roles)), fold(steps[role.step].preference for role in roles))
