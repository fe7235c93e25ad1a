"""nnsched explain"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any

import typer

from nnsched.cli import options, terminal
from nnsched.runtime.net import Net

_JSON_VERSION = 1
_NAME_LENGTH = 40

_Json = Mapping[str, Any]


def explain(
    model: options.ModelArgument,
    devices: options.DevicesOption = None,
    placement: options.PlacementOption = options.Placement.COST,
    goal: options.GoalOption = options.Goal.FAST_SINGLE_ANSWER,
    shapes: options.ShapesOption = None,
    signature: options.SignatureOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole plan as JSON.")] = False,
) -> None:
    """Show how a model is split over devices, and why."""
    with options.compiled(
        model, devices, placement=placement, goal=goal, signature=signature, shapes=shapes
    ) as net:
        if as_json:
            about = {
                "version": _JSON_VERSION,
                "model": net.name,
                "simulated": options.rests_on_simulation(net),
            }
            print(json.dumps(about | net.plan.explain(), indent=2))
        else:
            show_plan(net)


def show_plan(net: Net) -> None:
    plan = net.plan.explain()
    steps = f"{len(plan['steps'])} step{'s' * (len(plan['steps']) != 1)}"
    predicted = terminal.duration(plan["predicted_seconds"]) + " (simulated)" * options.rests_on_simulation(
        net
    )
    terminal.say(f"{net.name}: {steps} by the {plan['placement']} placement, predicted to take {predicted}")
    for step in plan["steps"]:
        device = options.label(net.plan.steps[step["index"]].device)
        terminal.heading(f"Step {step['index']} on {device}{_where(step)}, which prefers {_pair(step)}")
        _show_operations(step["operations"])
        if slow := [operation for operation in step["operations"] if operation["interpreted"]]:
            terminal.say(f"computed by the numpy reference: {_listing(slow)}", indent=2)
    for operation in plan["control_flow"]:
        terminal.heading(f"Interpreted by the runtime{_where(operation)}")
        _show_operations([operation])
    terminal.heading("Memory preferences: (alignment, padding), the largest over the steps that use a tensor")
    terminal.table(
        ["tensor", "name", "type", "prefers", "used by"],
        (
            [kind, _name(tensor), tensor["type"], _pair(tensor), _roles(tensor["roles"])]
            for kind, key in (("input", "inputs"), ("temporary", "temporaries"), ("output", "outputs"))
            for tensor in plan[key]
        ),
    )


def _show_operations(operations: Iterable[_Json]) -> None:
    """Those that are there for the same reasons are shown together."""
    groups = defaultdict(list)
    for operation in operations:
        rejections = (f"not {each['device']}: {each['reason']}" for each in operation["rejections"])
        groups[f"here: {operation['reason']}", *rejections].append(operation)
    for reasons, group in groups.items():
        terminal.say(_listing(group), indent=2)
        for reason in reasons:
            terminal.say(reason, indent=4, style="dim")


def _listing(operations: Sequence[_Json]) -> str:
    """Such as "operations 0-2, 5: 3 CONV_2D, ADD"."""
    indices = sorted({operation["index"] for operation in operations})
    runs = [[index for _, index in run] for _, run in groupby(enumerate(indices), lambda at: at[1] - at[0])]
    ranges = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    counts = Counter(operation["name"] for operation in operations)
    names = ", ".join(f"{count} {name}" if count > 1 else name for name, count in counts.items())
    return f"operation{'s' * (len(indices) > 1)} {ranges}: {names}"


def _name(tensor: _Json) -> str:
    """Converters join the names of all that they fuse, into hundreds of characters."""
    name = str(tensor["name"] or tensor["tensor"])
    return name if len(name) <= _NAME_LENGTH else f"{name[: _NAME_LENGTH - 3]}..."


def _where(item: _Json) -> str:
    return "" if item["scope"] == "main" else f" in {item['scope']}"


def _pair(item: _Json) -> str:
    return "({alignment}, {padding})".format_map(item["preference"])


def _roles(roles: Iterable[_Json]) -> str:
    verbs = {"input": "reads", "output": "writes"}
    return ", ".join(dict.fromkeys(f"step {role['step']} {verbs[role['direction']]}" for role in roles))
