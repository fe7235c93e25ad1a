"""Plans a model with no runtime, and so with no threads."""

from nnsched import ExecutionPreference
from nnsched.plan.bodies import with_own_bodies
from nnsched.plan.planner import complete, draft
from nnsched.plan.support import ask
from nnsched.runtime.compile.preparation import prepare


def plan_of(
    model, devices, placement="android", preference=ExecutionPreference.FAST_SINGLE_ANSWER, measured=None
):
    graph = with_own_bodies(model.graph)
    plan = draft(graph, {device: ask(device, graph) for device in devices}, placement, preference, measured)
    return complete(plan, [prepare(step.device, step.graph, preference) for step in plan.steps])


def pair(partition, index):
    preference = partition.boundaries[index].preference
    return preference.alignment, preference.padding
