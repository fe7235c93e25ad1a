"""Puts the passes together. A plan is drafted before its steps are prepared, and completed after."""

from collections.abc import Sequence
from dataclasses import replace

from nnsched.core.policy import ExecutionPreference
from nnsched.devices.interface import PreparedStep
from nnsched.graph.graph import Graph
from nnsched.memory.preference import device_preference
from nnsched.plan.android import place_as_android
from nnsched.plan.cost import homes_of, in_canonical_order, place_by_cost
from nnsched.plan.plan import Placement, Plan, Step
from nnsched.plan.roles import with_boundaries
from nnsched.plan.steps import partition
from nnsched.plan.support import Survey
from nnsched.plan.timing import Timing


def draft(graph: Graph, survey: Survey, placement: Placement, preference: ExecutionPreference) -> Plan:
    """All but what only a prepared step can tell. The graph comes from `with_own_bodies`."""
    devices = list(survey) if placement == "android" else in_canonical_order(list(survey))
    timing = Timing(graph, devices, preference)
    if placement == "android":
        choices = place_as_android(graph, survey, preference)
    else:
        choices = place_by_cost(graph, survey, timing)
    homes = homes_of(choices)
    main = timing.annotated(partition(graph, homes, devices), homes)
    return Plan(placement, main, tuple(main.steps()), choices, timing.finish(graph, homes))


def unprepared(plan: Plan) -> Plan:
    """Completes a plan as if each step had the default preference of its device's level."""
    steps = (
        replace(step, preference=device_preference(step.device.feature_level, None)) for step in plan.steps
    )
    return _with_steps(plan, tuple(steps))


def complete(plan: Plan, prepared: Sequence[PreparedStep]) -> Plan:
    steps = tuple(
        replace(
            step,
            preference=device_preference(step.device.feature_level, ready.preference),
            interpreted=tuple(ready.interpreted),
        )
        for step, ready in zip(plan.steps, prepared, strict=True)
    )
    return _with_steps(plan, steps)


def _with_steps(plan: Plan, steps: tuple[Step, ...]) -> Plan:
    return replace(plan, main=with_boundaries(plan.main, steps), steps=steps)
