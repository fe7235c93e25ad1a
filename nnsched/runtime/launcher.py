"""Takes a call from its arguments to its result. A net and its bursts share one launcher."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

import numpy as np

from nnsched.core.errors import Error, as_error
from nnsched.core.fence import Fence
from nnsched.devices.interface import PreparedStep, Slot
from nnsched.graph.types import Array
from nnsched.model.model import Model
from nnsched.plan.plan import Plan
from nnsched.runtime.admission import Admission
from nnsched.runtime.arguments import Inputs, accepted_shapes, names_of
from nnsched.runtime.batcher import Batcher
from nnsched.runtime.dispatcher import Spares
from nnsched.runtime.execution import Execution, PendingOutput, arrays_of
from nnsched.runtime.executor import Executor
from nnsched.runtime.interrupts import Uninterrupted
from nnsched.runtime.merging import Merger
from nnsched.runtime.options import RunOptions, Terms, terms_of
from nnsched.runtime.run import Run
from nnsched.runtime.statistics import Tally
from nnsched.runtime.submission import Services, Submitter
from nnsched.runtime.tensors import Named, Result, TensorInfo
from nnsched.runtime.waiting import checkpoint, give_up, give_up_sync

_INLINE_MARGIN = 0.002
"""Seconds. Nothing stops a run on the caller's thread, so one whose deadline is nearer goes to a device's."""


@dataclass(frozen=True, slots=True)
class Carried:
    """What a run inherits."""

    state: Sequence[Array]
    defaults: Mapping[int, Array | None]
    """By position, for the inputs that may be left out; None while one has no value yet."""


Outcome = tuple[Result, Sequence[Array]]
"""With the next state."""
_Call = tuple[list[Any], Terms, float, bool]
"""The arguments, the terms, the time of the call, and whether the first two are plain."""


class Launcher:
    def __init__(
        self,
        model: Model,
        plan: Plan,
        prepared: Sequence[PreparedStep],
        spares: Spares,
        services: Services,
        max_batch: int,
    ) -> None:
        self.name, self.plan = model.name, plan
        input_names, output_names = names_of(model)
        self.inputs = _described(plan, plan.main.graph.inputs, input_names)
        self.outputs = _described(plan, plan.main.graph.outputs, output_names)
        self.initial = Carried([np.require(value, requirements=["C", "A"]) for value in model.state], {})
        self.checks = Inputs(self.inputs, accepted_shapes(model))
        self._tally = Tally(len(plan.fallbacks))
        self.admission = Admission(services.queue_limit, self._tally)
        self._executor = executor = Executor(plan, prepared, spares)
        merger = Merger(self.name, plan, executor, self.admission, self._tally, services.notices)
        self.batcher = Batcher(merger, max_batch) if max_batch > 1 else None
        walk = self.batcher.offer if self.batcher else executor.walk
        self._submitter = Submitter(
            self.name, plan, self.checks, self.outputs, self.admission, services, executor.layout, walk
        )
        self._only = prepared[0] if plan.main.only_step else None
        self.freed = Fence()
        self.admission.drained.add_callback(self._free)

    def _free(self, _: Fence) -> None:
        self._only = None
        self._executor.close()
        self.freed.signal()

    def orphan(self, error: Error) -> None:
        """In the child of a fork, where no thread is left to run or free anything."""
        self.admission.orphan(error)
        self.freed.orphan(None)

    async def run(self, values: Sequence[object], carried: Carried, options: RunOptions) -> Outcome:
        call, run = self._begin(values, carried, options), None
        if isinstance(call, list):
            await checkpoint()
            return self._outcome(call, None)
        try:
            with Uninterrupted():
                run, outputs = self._submit(*call)
            await run.fence.wait()
        except BaseException as interruption:
            if run is not None:
                await give_up(run.fence, run.abort, interruption)
            raise
        return self._outcome(arrays_of(outputs), run)

    def run_sync(self, values: Sequence[object], carried: Carried, options: RunOptions) -> Outcome:
        call, run = self._begin(values, carried, options), None
        if isinstance(call, list):
            return self._outcome(call, None)
        try:
            with Uninterrupted():
                run, outputs = self._submit(*call)
            run.fence.wait_sync()
        except BaseException:
            if run is not None:
                give_up_sync(run.fence, run.abort)
            raise
        return self._outcome(arrays_of(outputs), run)

    def start(self, values: Sequence[object], options: RunOptions) -> Execution:
        try:
            called, terms = monotonic(), terms_of(options)
            arguments = [*self.checks.check(self.checks.arrange(values, {})), *self.initial.state]
            with Uninterrupted():
                run, outputs, layout = self._submitter.submit(arguments, terms, called, borrowing=False)
        except Exception as failure:
            raise self._named(failure) from failure.__cause__
        pending = [
            PendingOutput(run.fence, layout.types[index] if layout else info.type.with_shape(None), slot)
            for info, index, slot in zip(self.outputs, self.plan.main.graph.outputs, outputs, strict=False)
        ]
        return Execution(run, self.outputs.like(pending), self.plan.fallbacks)

    def _begin(self, values: Sequence[Any], carried: Carried, options: RunOptions) -> list[Array] | _Call:
        """The outputs, if the device computed them on the spot."""
        try:
            called, terms = monotonic(), terms_of(options)
            usual = self.checks.are_usual(values)
            if not usual:
                values = self.checks.check(self.checks.arrange(values, carried.defaults))
            arguments = [*values, *carried.state]
            plain = terms.plain and (usual or self._submitter.are_ready(arguments))
            has_time = terms.deadline is None or terms.deadline > called + _INLINE_MARGIN
            only = self._only if plain and has_time and not self.admission.refusal else None
            if only is None or (results := only.run_inline(arguments)) is None:
                return arguments, terms, called, plain
        except Exception as failure:
            raise self._named(failure) from failure.__cause__
        self._tally.count(None, monotonic() - called)
        return results

    def _submit(
        self, arguments: list[Any], terms: Terms, called: float, plain: bool
    ) -> tuple[Run, list[Slot]]:
        try:
            if plain:
                return self._submitter.submit_plainly(arguments, terms, called)
            return self._submitter.submit(arguments, terms, called, borrowing=True)[:2]
        except Exception as failure:
            raise self._named(failure) from failure.__cause__

    def _named(self, failure: Exception) -> Error:
        return as_error(failure).within(self.name)

    def _outcome(self, arrays: list[Array], run: Run | None) -> Outcome:
        names, fallbacks = self.outputs.names, self.plan.fallbacks
        if run and run.fallbacks:
            fallbacks += tuple(run.fallbacks)
        return Result(arrays[: len(names)], names, fallbacks), arrays[len(names) :]


def _described(plan: Plan, indices: Sequence[int], names: tuple[str, ...]) -> Named[TensorInfo]:
    tensors, boundaries = plan.main.graph.tensors, plan.main.boundaries
    pairs = zip(names, indices, strict=False)
    return Named([TensorInfo(name, tensors[at].type, boundaries[at].preference) for name, at in pairs], names)
