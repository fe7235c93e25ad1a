"""Where one step of a net can run: on its own device, prepared anew after a death, or on stand-ins."""

import logging
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from nnsched.core.errors import Error
from nnsched.core.fence import Fence
from nnsched.core.policy import ExecutionPreference
from nnsched.devices.interface import Costs, Device, PreparedStep, Slot
from nnsched.plan.plan import Fallback, Partition, Plan, Step
from nnsched.runtime.backoff import FIRST_DELAY, Backoff
from nnsched.runtime.buffers import Pools
from nnsched.runtime.compilation import CompileOptions, compile_graph
from nnsched.runtime.health import Health
from nnsched.runtime.preparation import prepare
from nnsched.runtime.run import Run
from nnsched.runtime.threads import Background, Job
from nnsched.runtime.vitals import Target

_log = logging.getLogger("nnsched")

_QUIET_SECONDS = 10.0
"""Between two lines of the log on one step's fallbacks."""


@dataclass(frozen=True, slots=True)
class Spares:
    """The devices that may stand in for one that fails, and the means to prepare them."""

    devices: Sequence[Device]
    preference: ExecutionPreference
    background: Background
    health: Health
    measured: Mapping[Device, Costs] = field(default_factory=dict)
    explicit: bool = False
    """Whether the caller chose the devices."""


class StandIn(Protocol):
    """The executor of a plan for just one step's graph."""

    plan: Plan

    def call(
        self, run: Run, body: Partition, inputs: Sequence[Slot], outputs: Sequence[Slot], done: Fence
    ) -> None: ...

    def close(self) -> None: ...


Recruit = Callable[[Plan, Sequence[PreparedStep], Spares, int], StandIn]


class Dispatcher:
    def __init__(
        self, step: Step, index: int, prepared: PreparedStep, pools: Pools, spares: Spares, recruit: Recruit
    ) -> None:
        """`index` is that of the net's own step, if this one stands in for it."""
        self.step, self.index, self.pools, self.health = step, index, pools, spares.health
        self.vitals = spares.health.vitals[step.device]
        self.target, self.backoff = Target(self.vitals, prepared), Backoff()
        self.spares = replace(spares, devices=[each for each in spares.devices if each is not step.device])
        self._recruit = recruit
        self._lock = threading.Lock()
        self._stand_in: Job[StandIn] | None = None
        self._planned = -math.inf
        self._renewal: Job[None] | None = None
        self._closed = False
        self._quiet_until, self._unlogged = -math.inf, 0

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self.target.release()
        if (job := self._stand_in) and not job.settle(Error("the model was closed")) and not job.error:
            job.value.close()

    def stand_in(self) -> Job[StandIn]:
        """The step, planned over the other devices. It is prepared when first needed, and kept."""
        with self._lock:
            now = self.vitals.clock()
            if self._stand_in is None or (self._stand_in.error and now >= self._planned + FIRST_DELAY):
                self._planned = now
                self._stand_in = self.spares.background.start(self._plan_anew, lambda each: each.close())
            return self._stand_in

    def _plan_anew(self, job: Job[StandIn]) -> StandIn:
        spares, name = self.spares, f"a stand-in for step {self.index} on {self.step.device.name}"
        options = CompileOptions(
            spares.devices, "cost", spares.preference, True, spares.health, spares.measured
        )
        plan, prepared = compile_graph(name, self.step.graph, options, job)
        return self._recruit(plan, prepared, spares, self.index)

    def renewal(self) -> Job[None] | None:
        """If the step has died with its device, a job that prepares it again."""
        with self._lock:
            if self.target.deaths == self.vitals.deaths:
                return None
            if self._renewal is None or self._renewal.done():
                self._renewal = self.spares.background.start(self._renew, lambda _: None)
            return self._renewal

    def _renew(self, _: Job[None]) -> None:
        device, graph = self.step.device, self.step.graph
        try:
            prepared = self.health.call(device, partial(prepare, device, graph, self.spares.preference))
        except Error as error:
            with self.vitals.lock:
                self.backoff.fail(error, self.vitals.clock())
            raise
        unwanted = Target(self.vitals, prepared)
        with self._lock:
            if not self._closed:
                unwanted, self.target = self.target, unwanted
        unwanted.release()

    def report(self, run: Run, error: Error, stand_in: StandIn) -> None:
        names = dict.fromkeys(step.device.name for step in stand_in.plan.steps)
        fallback = Fallback(self.step.device, "run", error, f"ran it on {' and '.join(names)}")
        if str(fallback) not in map(str, run.fallbacks):  # A loop comes here in every iteration.
            run.fallbacks.append(fallback)
        with self.vitals.lock:
            self.vitals.fallbacks += 1
            if (now := self.vitals.clock()) < self._quiet_until:
                self._unlogged += 1
                return
            self._quiet_until, unlogged, self._unlogged = now + _QUIET_SECONDS, self._unlogged, 0
        _log.warning("%s%s", fallback, f" (and {unlogged} more since the last report)" if unlogged else "")
