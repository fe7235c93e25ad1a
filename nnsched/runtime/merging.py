"""Computes several runs as one: joins their inputs along the first axis, and deals the results out."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from nnsched.core.errors import ResultCode
from nnsched.core.fence import Fence
from nnsched.core.policy import DEFAULT_LOOP_TIMEOUT, Priority
from nnsched.devices.interface import Slot
from nnsched.graph.types import Array
from nnsched.plan.plan import Plan
from nnsched.runtime.admission import Admission
from nnsched.runtime.execution import arrays_of
from nnsched.runtime.executor import Executor
from nnsched.runtime.frame import Frame
from nnsched.runtime.run import Notice, Run
from nnsched.runtime.statistics import Tally
from nnsched.runtime.trace import RunRecord

_NOT_FOR_ALL = (ResultCode.BAD_DATA, ResultCode.OUT_OF_MEMORY)
"""After these each run is computed alone, since the fault may be another's."""


@dataclass(frozen=True, slots=True)
class Merger:
    """A carrier is a run of the runtime's own. It works on copies, so the runs aboard can leave at once."""

    name: str
    plan: Plan
    executor: Executor
    admission: Admission
    tally: Tally
    notices: "weakref.WeakSet[Notice]"

    def carrier(self, priority: Priority, deadline: float | None) -> Run:
        return Run(self.name, priority, deadline, DEFAULT_LOOP_TIMEOUT, self.notices)

    def launch(self, carrier: Run, parts: Sequence[Sequence[Array]]) -> list[Slot]:
        """Each part has an array for each input. Gives the slots of the joined outputs."""
        outputs, done = [Slot() for _ in self.plan.main.graph.outputs], Fence()

        def walk() -> None:
            arrays = list(map(np.concatenate, zip(*parts, strict=True)))
            layout = self.executor.layout(tuple([array.shape for array in arrays]))
            self.executor.walk(
                Frame(carrier, self.plan.main, layout, [*map(Slot, arrays)], outputs, (), done)
            )

        self.admission.escort(carrier)
        done.add_callback(carrier.finish)
        carrier.then((), walk, done)
        return outputs

    def carry(self, carrier: Run, frames: Sequence[Frame]) -> None:
        if not (frames := [frame for frame in frames if frame.run.hold()]):
            return
        if traced := [frame.run.fence.record for frame in frames if frame.run.fence.record]:
            carrier.fence.record = RunRecord(self.name, carrier.priority, traced[0].called)
            for record in traced:
                record.steps = carrier.fence.record.steps
        parts = [arrays_of(frame.inputs) for frame in frames]
        outputs = self.launch(carrier, parts)
        carrier.fence.add_callback(partial(self._deal, carrier, frames, [len(p[0]) for p in parts], outputs))
        for frame in frames:
            frame.run.release()

    def alone(self, frame: Frame) -> None:
        frame.run.then((), partial(self.executor.walk, frame), frame.done)

    def _deal(
        self,
        carrier: Run,
        frames: Sequence[Frame],
        rows: Sequence[int],
        outputs: Sequence[Slot],
        fence: Fence,
    ) -> None:
        if (error := fence.error) is not None:
            for frame in frames:
                if error.code in _NOT_FOR_ALL:
                    self.alone(frame)
                else:
                    frame.run.fail(error, frame.done)
            return
        self.tally.batches += 1
        self.tally.merged_runs += len(frames)
        results, total, start = arrays_of(outputs), sum(rows), 0
        for frame, count in zip(frames, rows, strict=True):
            shares = [
                each[len(each) * start // total : len(each) * (start + count) // total] for each in results
            ]
            frame.run.fallbacks += carrier.fallbacks
            frame.run.then((), partial(_hand_over, frame, shares), frame.done)
            start += count


def _hand_over(frame: Frame, shares: Sequence[Array]) -> None:
    for slot, share in zip(frame.outputs, shares, strict=True):
        slot.fill(share)
    frame.done.settle(None)
