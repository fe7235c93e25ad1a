"""Takes a call from its arguments to its result. A net and its bursts share one launcher."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from time import monotonic
from typing import Any, cast

import numpy as np

from nnsched.core.errors import Error, as_error
from nnsched.core.fence import Fence
from nnsched.devices.interface import PreparedStep, Slot
from nnsched.graph.types import Array
from nnsched.model.model import Model
from nnsched.plan.plan import Plan
from nnsched.runtime.admission import Admission
from nnsched.runtime.arguments import Argument, Inputs, accepted_shapes, names_of
from nnsched.runtime.batcher import Batcher
from nnsched.runtime.delivery import Delivery
from nnsched.runtime.destinations import Destination, InMemory, destinations_of
from nnsched.runtime.dispatcher import Spares
from nnsched.runtime.execution import Execution, PendingOutput, arrays_of, result_of
from nnsched.runtime.executor import Executor
from nnsched.runtime.interrupts import Uninterrupted
from nnsched.runtime.merging import Merger
from nnsched.runtime.options import RunOptions, Terms, terms_of
from nnsched.runtime.repetition import Bound, Carried
from nnsched.runtime.run import Run
from nnsched.runtime.statistics import Tally
from nnsched.runtime.submission import Services, Submitter
from nnsched.runtime.tensors import Result, infos_of
from nnsched.runtime.trace import sources_of
from nnsched.runtime.waiting import checkpoint, give_up, give_up_sync

_INLINE_MARGIN = 0.002
"""Seconds. Nothing stops a run on the caller's thread, so one whose deadline is nearer goes to a device's."""


Outcome = tuple[Result, Sequence[Array]]
"""With the next state."""
_Call = tuple[list[Any], Mapping[int, Destination] | None, Terms, float]
"""The arguments, where the outputs go (None if all is plain), the terms, and the time of the call."""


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
        self.inputs = infos_of(plan, plan.main.graph.inputs, input_names, spares.explicit)
        self.outputs = infos_of(plan, plan.main.graph.outputs, output_names, spares.explicit)
        self.initial = Carried([np.require(value, requirements=["C", "A"]) for value in model.state], {})
        self.checks = Inputs(self.inputs, accepted_shapes(model))
        self._tally = Tally(len(plan.fallbacks))
        self.admission = Admission(services.queue_limit, self._tally)
        self._executor = executor = Executor(plan, prepared, spares)
        merger = Merger(self.name, plan, executor, self.admission, self._tally, services.notices)
        self.batcher = Batcher(merger, max_batch) if max_batch > 1 else None
        walk = self.batcher.offer if self.batcher else executor.walk
        residence = None if self.batcher else executor.residences[plan.main]
        self._submitter = Submitter(
            *(self.name, plan, self.checks, self.outputs, self.admission, services),
            *(executor.layout, walk, residence, sources_of(plan.main)),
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

    def bind(self, values: Sequence[object], out: object) -> Bound:
        try:
            self.admission.require_open()
            inputs = self.checks.check(self.checks.arrange(values, {}))
            arguments, destinations = [*inputs, *self.initial.state], self._destinations(out, inputs)
            self._submitter.check(arguments, destinations)
            on_host = not any(isinstance(each, InMemory) for each in destinations.values())
            return Bound(inputs, destinations, on_host and self._submitter.are_ready(arguments))
        except Exception as failure:
            raise self._named(failure) from failure.__cause__

    async def run(
        self, values: Sequence[object], carried: Carried, options: RunOptions, bound: Bound | None = None
    ) -> Outcome:
        call = self._resume(bound, carried, options) if bound else self._begin(values, carried, options)
        run = None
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

    def run_sync(
        self, values: Sequence[object], carried: Carried, options: RunOptions, bound: Bound | None = None
    ) -> Outcome:
        call = self._resume(bound, carried, options) if bound else self._begin(values, carried, options)
        run = None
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

    def start(self, values: Sequence[object], options: RunOptions, bound: Bound | None = None) -> Execution:
        try:
            called, terms = monotonic(), terms_of(options)
            if bound:
                inputs, destinations, terms = bound.inputs, bound.destinations, bound.terms(terms)
            else:
                inputs = self.checks.check(self.checks.arrange(values, {}))
                destinations = self._destinations(terms.out, inputs)
            with Uninterrupted():
                run, outputs, layout = self._submitter.submit(
                    [*inputs, *self.initial.state], destinations, terms, called, started=True
                )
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
                terms = replace(terms, burst=carried.burst) if carried.burst else terms
                return arguments, None if plain else self._destinations(terms.out, values), terms, called
        except Exception as failure:
            raise self._named(failure) from failure.__cause__
        self._tally.count(None, monotonic() - called)
        return results

    def _resume(self, bound: Bound, carried: Carried, options: RunOptions) -> list[Array] | _Call:
        """As `_begin`, with nothing left to check."""
        try:
            called, terms, arguments = monotonic(), terms_of(options), [*bound.inputs, *carried.state]
            has_time = terms.deadline is None or terms.deadline > called + _INLINE_MARGIN
            at_once = bound.are_plain and terms.plain and has_time and not self.admission.refusal
            only = self._only if at_once else None
            if only is None or (results := only.run_inline(cast("list[Array]", arguments))) is None:
                return arguments, bound.destinations, bound.terms(terms, carried.burst), called
            (delivery := Delivery(bound.destinations, list(map(Slot, results)), self.outputs.names)).copy()
        except Exception as failure:
            raise self._named(failure) from failure.__cause__
        self._tally.count(None, monotonic() - called)
        return [delivery.results.get(at, result) for at, result in enumerate(results)]

    def _destinations(self, out: object, inputs: Sequence[Argument]) -> Mapping[int, Destination]:
        return {} if out is None else destinations_of(out, self.outputs, inputs)

    def _submit(
        self,
        arguments: list[Any],
        destinations: Mapping[int, Destination] | None,
        terms: Terms,
        called: float,
    ) -> tuple[Run, list[Slot]]:
        try:
            if destinations is None:
                return self._submitter.submit_plainly(arguments, terms, called)
            return self._submitter.submit(arguments, destinations, terms, called, started=False)[:2]
        except Exception as failure:
            raise self._named(failure) from failure.__cause__

    def _named(self, failure: Exception) -> Error:
        return as_error(failure).within(self.name)

    def _outcome(self, arrays: list[Array], run: Run | None) -> Outcome:
        names, fallbacks = self.outputs.names, self.plan.fallbacks
        count = len(names)
        if run is None:
            return Result(arrays[:count], names, fallbacks), arrays[count:]
        return result_of(run, arrays[:count], names, fallbacks), arrays[count:]
