"""Puts the passes together. A plan is drafted before its steps are prepared, and completed after."""

from collections.abc import Sequence
from dataclasses import replace

from nnsched.core.policy import ExecutionPreference
from nnsched.devices.interface import PreparedStep
from nnsched.graph.graph import Graph
from nnsched.memory.preference import device_preference
from nnsched.plan.android import place_as_android
from nnsched.plan.cost import homes_of, in_canonical_order, place_by_cost
from nnsched.plan.plan import Placement, Plan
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
    main = partition(graph, homes, devices)
    return Plan(placement, main, tuple(main.steps()), choices, timing.finish(graph, homes))


def complete(plan: Plan, prepared: Sequence[PreparedStep]) -> Plan:
    steps = tuple(
        replace(
            step,
            preference=device_preference(step.device.feature_level, ready.preference),
            interpreted=tuple(ready.interpreted),
        )
        for step, ready in zip(plan.steps, prepared, strict=True)
    )
    return replace(plan, main=with_boundaries(plan.main, steps), steps=steps)
