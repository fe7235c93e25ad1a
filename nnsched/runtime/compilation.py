"""From a graph to prepared steps: asks the devices, plans, prepares, and plans again if a device fails."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nnsched.core.errors import Error, ResultCode
from nnsched.core.levels import FeatureLevel
from nnsched.core.policy import ExecutionPreference
from nnsched.devices.capabilities import Capability, PrepareOptions
from nnsched.devices.interface import Costs, Device, PreparedStep
from nnsched.devices.unsigned import with_conversions
from nnsched.graph.graph import Graph
from nnsched.memory.packing import strategy_for
from nnsched.model.delegate import offer
from nnsched.plan.android import cpu_among
from nnsched.plan.bodies import with_own_bodies
from nnsched.plan.plan import Fallback, Placement, Plan, Step
from nnsched.plan.planner import complete, draft, unprepared
from nnsched.plan.support import Answers, ask, refusing_all
from nnsched.runtime.health import Health
from nnsched.runtime.threads import Job, concurrently

_log = logging.getLogger("nnsched")


@dataclass(frozen=True, slots=True)
class CompileOptions:
    devices: Sequence[Device]
    placement: Placement
    preference: ExecutionPreference
    may_fall_back: bool
    health: Health
    measured: Mapping[Device, Costs] = field(default_factory=dict)
    """What calibration found. It counts before what the devices claim."""


def prepare(device: Device, graph: Graph, preference: ExecutionPreference) -> PreparedStep:
    options = PrepareOptions()
    if device.feature_level >= FeatureLevel.HIDL_1_1:
        options = replace(options, preference=preference)
    if Capability.EXTERNALLY_MANAGED_MEMORY in device.capabilities:
        options = replace(options, packing=strategy_for(Capability.MULTI_AXIS_PACKING in device.capabilities))
    if device.feature_level < FeatureLevel.HIDL_1_2:
        for index in graph.outputs:
            if not graph.tensors[index].type.is_static:
                raise Error(f"the size of {graph.describe(index)} is unknown, which needs feature level 29")
    offered = offer(graph, device.feature_level).graph
    prepared = device.prepare(offered, options)
    if not isinstance(prepared, PreparedStep):
        raise Error(f"prepare() must give a PreparedStep, not {prepared!r}")
    return with_conversions(prepared, graph, offered)


def plan_graph(name: str, graph: Graph, options: CompileOptions) -> Plan:
    """The plan that `compile_graph` would start from. Nothing is prepared, so nothing is JIT-compiled."""
    graph = with_own_bodies(graph)
    survey, fallbacks = _ask_all(name, graph, options)
    plan = draft(graph, survey, options.placement, options.preference, options.measured)
    return replace(unprepared(plan), fallbacks=tuple(fallbacks))


def compile_graph(
    name: str, graph: Graph, options: CompileOptions, job: Job[Any]
) -> tuple[Plan, list[PreparedStep]]:
    """Blocks. It gives up, and frees what it has prepared, soon after `job` fails."""

    def prepare_step(step: Step) -> PreparedStep:
        job.checkpoint()
        return options.health.call(step.device, lambda: prepare(step.device, step.graph, options.preference))

    graph = with_own_bodies(graph)
    survey, fallbacks = _ask_all(name, graph, options)
    job.checkpoint()
    plan = draft(graph, survey, options.placement, options.preference, options.measured)
    while True:
        outcomes = concurrently(prepare_step, plan.steps)
        prepared = [each for each in outcomes if not isinstance(each, Error)]
        failures = [
            (step, each) for step, each in zip(plan.steps, outcomes, strict=True) if isinstance(each, Error)
        ]
        if not failures:
            return replace(complete(plan, prepared), fallbacks=tuple(fallbacks)), prepared
        for each in prepared:
            each.close()
        job.checkpoint()
        step, failure = failures[0]
        error = failure.within(f"device {step.device.name} failed to prepare step {step.index}")
        if error.code in (ResultCode.BAD_DATA, ResultCode.UNEXPECTED_NULL):
            raise error
        remedy = _exclude(step.device, graph, survey, options.placement, failure)
        try:
            plan = draft(graph, survey, options.placement, options.preference, options.measured)
        except Error:
            raise error from error.__cause__
        fallbacks.append(_allowed(name, Fallback(step.device, "prepare", error, remedy), options))


def _ask_all(
    name: str, graph: Graph, options: CompileOptions
) -> tuple[dict[Device, Answers], list[Fallback]]:
    survey, fallbacks = {}, []

    def consult(device: Device) -> Answers:
        if options.may_fall_back and (objection := options.health.objection(device)):
            raise Error(objection, ResultCode.UNAVAILABLE_DEVICE)
        return options.health.call(device, lambda: ask(device, graph))

    replies = concurrently(consult, options.devices)
    for device, reply in zip(options.devices, replies, strict=True):
        if isinstance(reply, Error):
            error = reply.within(f"device {device.name} failed to say what it supports")
            if len(options.devices) == 1:
                raise error
            fallbacks.append(_allowed(name, Fallback(device, "query", error, "planned without it"), options))
            reply = refusing_all(graph, f"it failed to answer: {reply}")
        survey[device] = reply
    return survey, fallbacks


def _allowed(name: str, fallback: Fallback, options: CompileOptions) -> Fallback:
    if not options.may_fall_back:
        raise fallback.error
    _log.warning("%s: %s", name, fallback)
    return fallback


def _exclude(
    failed: Device, graph: Graph, survey: dict[Device, Answers], placement: Placement, failure: Error
) -> str:
    """Takes the device out of the survey, and says what follows."""
    survey[failed] = refusing_all(graph, f"it failed to prepare a step: {failure}")
    cpu = cpu_among(survey)
    if placement != "android" or cpu is None or any(survey[cpu].values()):
        return "planned without it"
    for device in survey.keys() - {failed, cpu}:
        survey[device] = refusing_all(graph, f"after {failed.name} failed, Android uses the CPU alone")
    return "put the whole model on cpu"
