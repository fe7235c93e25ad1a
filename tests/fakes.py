"""Devices whose answers, faults and timing a test controls, and a few small models."""

import asyncio
import threading

import numpy as np

from nnsched import Error, Fence, ModelBuilder
from nnsched.core.levels import FeatureLevel
from nnsched.devices.blocking import BlockingDevice, BlockingStep
from nnsched.devices.interface import Costs, DeviceBuffer, Performance
from nnsched.graph.types import Kind
from nnsched.ops.reference import run_graph

PATIENCE = 20
"""Seconds after which a wait counts as a hang."""


class FakeDevice(BlockingDevice):
    """Computes by the reference. Clearing `go` holds each run after it has signalled `entered`."""

    def __init__(
        self,
        name="fake",
        level=FeatureLevel.AIDL_4,
        *,
        takes=None,
        figure=1.0,
        prompt=True,
        prefers=None,
        **costs,
    ):
        super().__init__(name)
        self.feature_level, self.stops_promptly = FeatureLevel(level), prompt
        self.takes, self.prefers = takes, prefers
        performance = figure if isinstance(figure, Performance) else Performance(figure, figure)
        self.costs = Costs(dict.fromkeys(Kind, performance), performance, performance, performance, **costs)
        self.fails = set()
        self.shown, self.options, self.steps, self.submitted, self.executed = [], [], [], [], []
        self.go, self.entered = threading.Event(), Fence()
        self.go.set()

    def fail_if(self, phase):
        if phase in self.fails:
            raise RuntimeError(f"{phase} broke")

    def supports(self, graph):
        self.fail_if("query")
        self.shown.append(graph)
        takes = self.takes or (lambda _: True)
        if not callable(takes):
            return [None if each.kind in takes else "not on its list" for each in graph.operations]
        return [None if takes(each) else "not on its list" for each in graph.operations]

    def prepare(self, graph, options):
        self.fail_if("prepare")
        self.options.append(options)
        self.steps.append(step := FakeStep(self, graph))
        return step


class FakeStep(BlockingStep):
    closed = False

    def __init__(self, device, graph):
        super().__init__(device)
        self.graph, self.preference = graph, device.prefers

    def submit(self, request, wait_for):
        self.device.fail_if("submit")
        self.device.submitted.append((request, list(wait_for)))
        return super().submit(request, wait_for)

    def execute(self, request):
        device = self.device
        device.executed.append(request)
        free = device.go.is_set()  # A test may clear it for the next run as soon as it sees `entered`.
        device.entered.settle(None)
        if not free and not device.go.wait(PATIENCE):
            raise Error("the test never let the device go on")
        device.fail_if("run")
        inputs = [own.array if (own := slot.on(device)) else slot.array for slot in request.inputs]
        results = run_graph(self.graph, inputs, loop_timeout=request.loop_timeout)
        for slot, result in zip(request.outputs, results, strict=True):
            slot.fill(result)

    def close(self):
        self.closed = True


class FakeBuffer(DeviceBuffer):
    """It lends itself as host memory, though by the kind of device that it claims, it is not."""

    def __init__(self, device, array):
        super().__init__(device, array.dtype, array.shape)
        self.array = array

    def read(self, into):
        self.device.reads.append(threading.current_thread())
        into[...] = self.array

    def write(self, array):
        self.array[...] = array

    def overlaps(self, other):
        return np.may_share_memory(self.array, other.array)

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return 2, 0


class Foreign:
    """Another library's tensor on a GPU."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 2, 0


class KeepingDevice(FakeDevice):
    """Has memory of its own. `reads` has the thread of each copy to the host."""

    keeps_tensors = True

    def __init__(self, name="gpu", level=FeatureLevel.AIDL_4, **options):
        super().__init__(name, level, **{"figure": 0.1, **options})
        self.reads = []

    def allocate(self, type_):
        self.fail_if("allocate")
        return FakeBuffer(self, np.full(type_.extents, 77, type_.dtype))

    def adopt(self, tensor):
        return FakeBuffer(self, tensor.array)


async def settle():
    """Lets the other tasks get as far as they can."""
    for _ in range(5):
        await asyncio.sleep(0)


def floats(*values):
    return np.array(values, np.float32)


def model_of(function, *shapes, **options):
    """`function(builder, *inputs)` gives one value or a tuple. The inputs are called x, y and z."""
    b = ModelBuilder(**options)
    results = function(
        b, *(b.input(name, shape) for name, shape in zip("xyz", shapes or [(3,)], strict=False))
    )
    return b.build(*(results if isinstance(results, tuple) else (results,)))


def plus_one(shape=(3,)):
    return model_of(lambda b, x: b.add(x, 1), shape)


def three_steps(shape=(3,)):
    """2 * |x + 1|. A device that takes ADD and MUL, or one of level 27, leaves a gap in the middle."""
    return model_of(lambda b, x: b.mul(b.abs(b.add(x, 1)), 2), shape)


def doubling_until(limit):
    condition, body = model_of(lambda b, x: b.less(x, limit), (1,)), model_of(lambda b, x: b.mul(x, 2), (1,))
    return model_of(lambda b, x: b.while_(x, condition=condition, body=body), (1,))


def names(plan):
    return [step.device.name for step in plan.steps]
