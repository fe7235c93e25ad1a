"""A plan as lists, dicts, strings and numbers."""

from dataclasses import asdict
from typing import Any

from nnsched.graph.graph import Operation
from nnsched.plan.layout import lay_out
from nnsched.plan.plan import ControlFlow, Partition, Plan, Step

Json = dict[str, Any]


def explain(plan: Plan) -> Json:
    found: Json = {"steps": [], "control_flow": [], "temporaries": [], "pools": []}
    _add(found, plan, plan.main, "main")
    graph = plan.main.graph
    return {
        "placement": plan.placement,
        "predicted_seconds": plan.predicted_seconds,
        "inputs": [_tensor(plan.main, index) for index in graph.inputs],
        "outputs": [_tensor(plan.main, index) for index in graph.outputs],
        **found,
        "fallbacks": [
            {
                "device": each.device.name,
                "during": each.during,
                "error": str(each.error),
                "remedy": each.remedy,
            }
            for each in plan.fallbacks
        ],
    }


def _add(found: Json, plan: Plan, partition: Partition, scope: str) -> None:
    layout, results = lay_out(partition, partition.graph), set(partition.graph.outputs)
    if layout.pool_size:
        found["pools"].append({"scope": scope, "size": layout.pool_size})
    for stage in partition.stages:
        for index in stage.outputs:
            if index not in results:
                at = layout.temporaries.get(index)
                place = {"offset": at and at.offset, "padded_length": at and at.length + at.extra}
                found["temporaries"].append({"scope": scope, **_tensor(partition, index), **place})
        if isinstance(stage, Step):
            found["steps"].append({"scope": scope, **_step(plan, partition, stage)})
            continue
        found["control_flow"].append({"scope": scope, **_operation(plan, stage.operation)})
        parts = ("then", "else") if stage.operation.kind == "IF" else ("condition", "body")
        for part, body in zip(parts, stage.bodies, strict=True):
            _add(found, plan, body, f"{scope}/{stage.operation.origin.index}/{part}")


def _step(plan: Plan, partition: Partition, step: Step) -> Json:
    interpreted = set(step.interpreted)
    return {
        "index": step.index,
        "device": step.device.name,
        "feature_level": int(step.device.feature_level),
        "after": [index for at in step.after for index in _indices(partition.stages[at])],
        "preference": asdict(step.preference),
        "inputs": list(step.inputs),
        "outputs": list(step.outputs),
        "operations": [
            {**_operation(plan, operation), "interpreted": operation.origin in interpreted}
            for operation in step.operations
        ],
    }


def _indices(stage: Step | ControlFlow) -> list[int]:
    if isinstance(stage, Step):
        return [stage.index]
    return [step.index for body in stage.bodies for step in body.steps()]


def _operation(plan: Plan, operation: Operation) -> Json:
    choice = plan.choices[operation]
    return {
        "index": operation.origin.index,
        "name": operation.origin.name,
        "kind": operation.kind,
        "reason": choice.reason,
        "rejections": [
            {"device": each.device.name, "declined": each.declined, "reason": each.reason}
            for each in choice.rejections
        ],
    }


def _tensor(partition: Partition, index: int) -> Json:
    tensor, boundary = partition.graph.tensors[index], partition.boundaries[index]
    return {
        "tensor": index,
        "name": tensor.name,
        "type": str(tensor.type),
        "preference": asdict(boundary.preference),
        "roles": [asdict(role) for role in boundary.roles],
    }
