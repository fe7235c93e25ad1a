"""Measures what a GPU's launches, transfers and arithmetic cost, by timing a few small steps."""

import statistics
import time
from contextlib import closing

import numpy as np

from nnsched.devices.capabilities import PrepareOptions
from nnsched.devices.cost.prediction import compute_seconds
from nnsched.devices.cost.work import Work, nominal_rates
from nnsched.devices.interface import Costs, Device, Performance, Request, Slot
from nnsched.graph.graph import Graph
from nnsched.graph.types import Extents, Kind
from nnsched.model.builder import ModelBuilder

_RUNS, _LAYERS = 9, 16
_TINY, _LARGE, _IMAGE = (1, 1, 1, 4), (1, 512, 512, 4), (1, 56, 56, 256)


def _layers(shape: Extents, count: int) -> Graph:
    b = ModelBuilder("probe")
    x, weights = b.input("x", shape), b.constant(np.zeros((shape[-1], 1, 1, shape[-1]), np.float32))
    for _ in range(count):
        x = b.conv_2d(x, weights)
    return b.build(x).graph


def _seconds(device: Device, graph: Graph) -> float:
    """From the host's arrays to the host's arrays."""
    slots = [
        [Slot(np.ones(each.extents, each.dtype))] for each in graph.types((*graph.inputs, *graph.outputs))
    ]
    times = []
    with closing(device.prepare(graph, PrepareOptions())) as step:
        for _ in range(_RUNS):
            start = time.perf_counter()
            step.submit(Request(slots[0], slots[1]), ()).wait_sync()
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def measured_costs(device: Device) -> Costs:
    """Each figure is the difference between two steps. Noise may swallow it, so each has a floor."""

    def beyond(base: float, graph: Graph) -> float:
        return max(_seconds(device, graph) - base, base / 100)

    device.open()
    with closing(device):
        launch, large = _seconds(device, _layers(_TINY, 1)), _layers(_LARGE, 1)
        per_byte = beyond(launch, large) / sum(
            each.nbytes for each in large.types((*large.inputs, *large.outputs))
        )
        per_kernel = beyond(launch, _layers(_TINY, 1 + _LAYERS)) / _LAYERS
        layers = beyond(_seconds(device, _layers(_IMAGE, 1)), _layers(_IMAGE, 1 + _LAYERS))
    speed = Performance(layers / compute_seconds(_layers(_IMAGE, _LAYERS), Costs()))
    return Costs(
        dict.fromkeys(Kind, speed),
        relaxed=speed,
        launch_seconds=launch,
        transfer_seconds_per_byte=per_byte,
        rates={**nominal_rates(), Work.OPERATIONS: per_kernel / speed.time},
    )
