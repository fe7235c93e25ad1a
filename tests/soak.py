"""Random requests against devices that keep breaking. The seed fixes the choices, though not their timing."""

import asyncio
import random
import sys
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field
from unittest.mock import patch

import anyio
import numpy as np

from nnsched import CancelledError, DeadlineError, Error, Fence, Priority, ResultCode, Runtime
from nnsched.core import backoff
from nnsched.devices import CpuDevice, Faults, SimulatedDevice, When
from tests.fakes import PATIENCE, model_of
from tests.leaks import leaking_nothing, logging_no_traceback, resident_bytes, runs_alive

ROUNDS, CLIENTS, QUEUE_LIMIT = 10, 12, 8
ROWS, WIDTH = (0, 1, 3, 3, 64, 2000), 8
HANG_TIMEOUT = 0.04
GAPS = {"hidl-1.0": set(), "hidl-1.2": {"ADD"}, "aidl-1": {"ADD", "ABS"}}
"""What each device leaves out, so that even the slowest has work."""
CANARY = -12345
WEIGHTS = np.roll(np.eye(WIDTH, dtype=np.float32), 1, axis=0) - np.eye(WIDTH, dtype=np.float32)


def dense(b, x):
    return b.abs(b.fully_connected(x, WEIGHTS, np.ones(WIDTH, np.float32)))


def branching(b, x):
    arms = (model_of(lambda b, x, by=by: b.add(x, by), (None, WIDTH)) for by in (1, 2))
    return b.neg(b.if_([False], x, then_branch=next(arms), else_branch=next(arms)))


# Each keeps its input's shape, so that any can follow any, and is exact on small whole numbers.
MODELS = [
    (lambda b, x: b.add(x, 1), lambda x: x + 1),
    (lambda b, x: b.mul(b.abs(b.add(x, 1)), 2), lambda x: 2 * abs(x + 1)),
    (lambda b, x: b.add(b.neg(x), b.mul(b.abs(x), 3)), lambda x: 3 * abs(x) - x),
    (dense, lambda x: abs(x @ WEIGHTS.T + 1)),
    (branching, lambda x: -(x + 2)),
]


@dataclass
class Report:
    outcomes: Counter = field(default_factory=Counter)
    """Of each run."""
    blocks: list[int] = field(default_factory=list)
    """Python's allocations after each round."""
    resident_bytes: list[int] = field(default_factory=list)
    devices: dict = field(default_factory=dict)


def soak(runs, seed, backend="asyncio"):
    """Raises AssertionError at the first broken promise. Judging the memory in the report is left open."""

    async def main():
        devices = [*(_simulated(name, gaps) for name, gaps in GAPS.items()), CpuDevice(threads=2)]
        async with Runtime(devices, queue_limit=QUEUE_LIMIT, hang_timeout=HANG_TIMEOUT) as runtime:
            return await Soak(runtime, seed, backend).run(runs)

    # Short delays bring devices back often enough to fail again.
    with (
        leaking_nothing(),
        logging_no_traceback(),
        patch.multiple(backoff, FIRST_DELAY=0.004, LONGEST_DELAY=0.02),
    ):
        return anyio.run(main, backend=backend)


def _simulated(name, gaps):
    device = SimulatedDevice(name)
    device.profile = device.profile.model_copy(update={"except_operations": gaps})
    return device


class Soak:
    def __init__(self, runtime, seed, backend):
        self.runtime, self.seed, self.report = runtime, seed, Report()
        self.simulated = runtime.devices[:-1]
        self.ways = ["wait"] * 3 + ["scope"] + (["timeout", "task"] if backend == "asyncio" else [])
        self.nets, self.canaries = [], deque()

    async def run(self, runs):
        dice, alive = random.Random(self.seed), runs_alive()
        self.nets = [await self.compile(dice, at) for at in range(3 * len(MODELS))]
        for round_ in range(1, ROUNDS + 1):
            async with anyio.create_task_group() as background:
                background.start_soon(self.sabotage, random.Random(dice.random()))
                async with anyio.create_task_group() as clients:
                    for _ in range(CLIENTS):
                        clients.start_soon(self.client, random.Random(dice.random()), runs * round_ // ROUNDS)
                background.cancel_scope.cancel()
            await self.take_stock(alive)
        return self.report

    async def compile(self, dice, at):
        """The last third may not fall back, so they keep meeting the faults."""
        build, expect = MODELS[at % len(MODELS)]
        strict = at >= 2 * len(MODELS)
        devices = [*dice.sample(self.simulated, dice.randint(1, 2)), self.runtime.devices[-1]]
        net = await self.runtime.compile(
            model_of(build, (None, WIDTH)),
            shapes=[(3, WIDTH)],
            devices=devices if strict else None,
            placement="android" if at >= len(MODELS) else dice.choice(["android", "cost"]),
            max_batch=1 if build is branching else dice.choice([1, 1, 8]),
        )
        return net, expect, strict

    async def sabotage(self, dice):
        """Keeps changing the faults, and swaps some of the models under load."""
        while True:
            often = When(after=dice.randrange(3), calls=dice.choice([1, 3, None]), probability=dice.random())
            kinds = [
                "fail_query",
                "fail_prepare",
                "fail_run",
                "hang_query",
                "hang_prepare",
                "hang_run",
                "die",
            ]
            chosen = dict.fromkeys(dice.sample(kinds, dice.randrange(3)), often)
            dice.choice(self.simulated).faults = Faults(
                **chosen,
                hang_seconds=dice.choice([0.002, 2 * HANG_TIMEOUT]),
                claim_everything=dice.random() < 0.1,
                slowdown=dice.choice([1, 1, 3]),
                seed=dice.randrange(1000),
            )
            await anyio.sleep(0.02)
            if dice.random() < 0.2:
                fresh = await self.compile(dice, at := dice.randrange(len(MODELS)))
                stale, self.nets[at] = self.nets[at], fresh
                await stale[0].aclose()

    async def take_stock(self, alive):
        for device in self.simulated:
            device.faults = Faults()
        with anyio.fail_after(PATIENCE):
            devices = self.runtime._health.devices.values()
            while any(each.in_flight or each.stuck() for each in devices) or runs_alive() > alive:
                await anyio.sleep(0.01)
        self.check_canaries(keep=0)
        self.report.devices = self.runtime.statistics().devices
        self.report.blocks.append(sys.getallocatedblocks())
        self.report.resident_bytes.append(resident_bytes())

    def take_back(self, *arrays):
        """They are the caller's again. A device that still writes to one will spoil the canary."""
        for array in arrays:
            array[...] = CANARY
        self.canaries.extend(arrays)
        self.check_canaries(keep=1000)

    def check_canaries(self, keep):
        while len(self.canaries) > keep:
            assert (self.canaries.popleft() == CANARY).all(), "a buffer was written after its await had ended"

    async def client(self, dice, runs):
        while self.report.outcomes.total() < runs:
            x = np.random.default_rng(dice.getrandbits(32)).integers(-9, 9, (dice.choice(ROWS), WIDTH))
            with anyio.fail_after(PATIENCE):
                await (self.chain if dice.random() < 0.2 else self.single)(dice, x.astype(np.float32))

    def options(self, dice, like):
        deadline = time.monotonic() + dice.expovariate(200) if dice.random() < 0.2 else None
        out = np.empty_like(like) if dice.random() < 0.5 else None
        return {"priority": dice.choice(list(Priority)), "deadline": deadline, "out": out}

    async def single(self, dice, x):
        at, options = dice.randrange(len(self.nets)), self.options(dice, x)
        expected, strict = self.nets[at][1](x), self.nets[at][2]

        async def run():
            try:
                result = await self.nets[at][0].run(x, **options)
            except Error as error:
                return self.judge(error, options["deadline"], strict, cancelled=False)
            return self.verify(result, expected)

        outcome = await _interrupted(run, dice.choice(self.ways), dice.expovariate(500))
        self.take_back(*(each for each in (x, options["out"]) if each is not None))
        self.report.outcomes[outcome] += 1

    async def chain(self, dice, x):
        """Runs that feed one another behind a fence, which may fail. Any of them may be cancelled."""
        gate, value, expected, links = Fence(), x, x.copy(), []
        for net, expect, strict in dice.choices(self.nets, k=dice.randint(1, 4)):
            options = self.options(dice, x)
            try:
                execution = net.start(value, after=[] if links else [gate], **options)
            except Error as error:
                if error.code is not ResultCode.RESOURCE_EXHAUSTED_TRANSIENT:
                    raise
                break
            value, expected = execution.outputs[0], expect(expected)
            links.append((execution, expected, options, strict))
        self.take_back(x)
        await anyio.sleep(dice.choice([0, 0.001]))
        gate.settle(cause := Error("the camera is gone") if dice.random() < 0.1 else None)
        await anyio.sleep(dice.choice([0, 0.001]))
        victim = dice.randrange(4 * len(links) + 1)
        if victim < len(links):
            links[victim][0].cancel()
        for execution, *_ in links:
            with suppress(Error):
                await execution.fence  # Outputs are lent to the next run until that has ended.
        for at, (execution, expected, options, strict) in enumerate(links):
            try:
                outcome = self.verify(await execution, expected)
                assert cause is None, "a run succeeded though what it depends on had failed"
            except Error as error:
                inherited = cause is not None and "depends on failed" in str(error)
                outcome = (
                    "inherited" if inherited else self.judge(error, options["deadline"], strict, at == victim)
                )
                cause = error
            if options["out"] is not None:
                self.take_back(options["out"])
            self.report.outcomes[outcome] += 1

    def verify(self, result, expected):
        np.testing.assert_array_equal(result[0], expected, strict=True)
        self.take_back(result[0])
        return "fell back" if result.fallbacks else "right"

    def judge(self, error, deadline, strict, cancelled):
        if isinstance(error, DeadlineError) and deadline is not None and time.monotonic() >= deadline:
            return "late"
        if isinstance(error, CancelledError) and cancelled:
            return "cancelled"
        faults = ("simulated", "driver died", "it hung", "needs feature level 29")
        if strict and any(each in str(error) for each in faults):
            return "raised"
        raise AssertionError(f"the wrong error: {error!r}") from error


async def _interrupted(run, way, delay):
    if way == "scope":
        with anyio.move_on_after(delay):
            return await run()
    elif way == "timeout":
        with suppress(TimeoutError):
            async with asyncio.timeout(delay):
                return await run()
    elif way == "task":
        task = asyncio.create_task(run())
        while not task.done():  # Again and again, as an impatient caller would.
            await asyncio.wait([task], timeout=delay)
            task.cancel()
        if not task.cancelled():
            return task.result()
    else:
        return await run()
    return f"cancelled by {way}"
