"""Random graphs and devices, and the best plan for them by trying every one. It shares no code with plan/."""

import itertools
import math
from dataclasses import replace
from functools import cache

import numpy as np

from nnsched import ExecutionPreference, ModelBuilder
from nnsched.devices.cost.prediction import compute_seconds
from nnsched.devices.interface import Performance
from tests.fakes import FakeDevice

KINDS = "FULLY_CONNECTED", "TANH", "ABS", "CONCATENATION"


def random_model(rng, operations):
    b = ModelBuilder()
    values, unread = [b.input("x", (64, int(rng.integers(8, 256))))], {}
    for _ in range(operations):
        first, second = (values[at] for at in rng.integers(max(0, len(values) - 3), len(values), 2))
        match rng.choice(KINDS, p=[0.55, 0.1, 0.1, 0.25]):
            case "FULLY_CONNECTED":
                weights = np.zeros((int(2 ** rng.uniform(3, 9)), first.shape[1]), np.float32)
                result = b.fully_connected(first, weights)
            case "CONCATENATION":
                result = b.concatenation(first, second, axis=1)
                unread.pop(second, None)
            case kind:
                result = getattr(b, kind.lower())(first)
        unread.pop(first, None)
        values.append(result)
        unread[result] = None
    return b.build(*unread)


def random_devices(rng):
    def accelerator(name):
        return FakeDevice(
            name,
            takes={kind for kind in KINDS if rng.random() < 0.75} or {KINDS[0]},
            figure=Performance(*10 ** rng.uniform(-0.8, 0.3, 2)),
            launch_seconds=10 ** rng.uniform(-6, -4.3),
            transfer_seconds_per_byte=10 ** rng.uniform(-12, -9.7),
        )

    return [FakeDevice("cpu", launch_seconds=5e-6), *map(accelerator, "ab"[: rng.integers(1, 3)])]


def cost_of(graph, steps, preference):
    """Of steps given as pairs of a device and operations, in an order that can run."""
    progress = {}, {}, 0.0
    for device, operations in steps:
        progress = _advanced(graph, progress, device, frozenset(operations), preference)
    return _total(progress, preference)


def least_cost(graph, devices, preference):
    """Over every way to group the operations into steps, to order the steps and to give each a device."""
    writers = {index: each for each in graph.operations for index in each.outputs}
    needs = {each: {writers[index] for index in each.reads if index in writers} for each in graph.operations}
    best = math.inf

    @cache
    def next_steps(left):
        listed = [each for each in graph.operations if each in left]
        subsets = (each for size in range(len(left), 0, -1) for each in itertools.combinations(listed, size))
        runnable = [
            step for step in map(frozenset, subsets) if all(needs[each] & left <= step for each in step)
        ]
        return [
            (device, step)
            for step, device in itertools.product(runnable, devices)
            if device.takes is None or all(each.kind in device.takes for each in step)
        ]

    def explore(left, progress):
        nonlocal best
        if _total(progress, preference) < best:
            if not left:
                best = _total(progress, preference)
            for device, step in next_steps(left):
                explore(left - step, _advanced(graph, progress, device, step, preference))

    explore(frozenset(graph.operations), ({}, {}, 0.0))
    return best


def _advanced(graph, progress, device, step, preference):
    (free_at, ready_at, energy), (inputs, outputs, seconds, used) = progress, _alone(graph, device, step)
    start = free_at.get(device, 0)
    if preference is ExecutionPreference.FAST_SINGLE_ANSWER:
        start = max([start, *(ready_at.get(index, 0) for index in inputs)])
    end = start + seconds
    return free_at | {device: end}, ready_at | dict.fromkeys(outputs, end), energy + used


def _total(progress, preference):
    free_at, _, energy = progress
    return energy if preference is ExecutionPreference.LOW_POWER else max(free_at.values(), default=0)


@cache
def _alone(graph, device, step):
    written = {index for each in step for index in each.outputs}
    inputs = {index for each in step for index in each.reads if graph.tensors[index].value is None} - written
    wanted = {
        *graph.outputs,
        *(index for each in graph.operations if each not in step for index in each.reads),
    }
    outputs, costs = written & wanted, device.costs
    part = graph.extract([each for each in graph.operations if each in step], list(inputs), list(outputs))
    moved = sum(type_.nbytes for type_ in graph.types(inputs | outputs))
    overhead = costs.launch_seconds + moved * costs.transfer_seconds_per_byte
    by_power = replace(costs, by_kind={kind: Performance(each.power) for kind, each in costs.by_kind.items()})
    return (
        inputs,
        outputs,
        overhead + compute_seconds(part, costs),
        overhead + compute_seconds(part, by_power),
    )
