"""An execution is in preparation, then in computation, then completed, and if it is reusable goes round."""

import threading
from collections.abc import Sequence

from nnsched.core.errors import BadStateError, Error, InsufficientSizeError, as_error, require
from nnsched.core.levels import Feature
from nnsched.graph.types import Extents
from nnsched.model.nnapi import Operand
from nnsched.ndk.arguments import Arguments
from nnsched.ndk.codes import DURATIONS, UNMEASURED
from nnsched.ndk.compilation import Burst, Compilation
from nnsched.ndk.event import Event
from nnsched.ndk.footprints import require_apart
from nnsched.ndk.handles import Handled
from nnsched.ndk.memory import Memory
from nnsched.ndk.pointers import null
from nnsched.runtime import execution
from nnsched.runtime.io.tensors import Result
from nnsched.runtime.net import Binding
from nnsched.runtime.options import RunOptions


class ShortOutput(Exception):
    """An answer about an output that had too little room. C gets it, and OUTPUT_INSUFFICIENT_SIZE."""

    def __init__(self, answer: object) -> None:
        self.answer = answer


class Execution(Handled):
    def __init__(self, compilation: Compilation) -> None:
        self._compilation, self._net = compilation, compilation.net
        self._inputs, self._outputs = Arguments(compilation, "input"), Arguments(compilation, "output")
        self._options: RunOptions = compilation.options.copy()
        self._lock, self._reusable, self._launched = threading.RLock(), False, False
        self._binding: Binding | None = None
        self._started: tuple[execution.Execution, Event] | None = None
        self._outcome: Result | Error | None = None
        """None until it has completed."""

    def set_input(self, index: int, stated: Operand | None, buffer: int, length: int) -> None:
        self._set_buffer(self._inputs, index, stated, buffer, length)

    def set_output(self, index: int, stated: Operand | None, buffer: int, length: int) -> None:
        self._set_buffer(self._outputs, index, stated, buffer, length)

    def _set_buffer(
        self, side: Arguments, index: int, stated: Operand | None, buffer: int, length: int
    ) -> None:
        if length and not buffer:
            raise null("buffer")
        self._require_preparing()
        side.set_buffer(index, stated, buffer, length)

    def set_input_from_memory(self, index: int, stated: Operand | None, memory: Memory, *region: int) -> None:
        self._require_preparing()
        self._inputs.set_memory(index, stated, memory, *region)

    def set_output_from_memory(
        self, index: int, stated: Operand | None, memory: Memory, *region: int
    ) -> None:
        self._require_preparing()
        self._outputs.set_memory(index, stated, memory, *region)

    def enable_padding(self, enable: bool) -> None:
        self._require_preparing()
        if self._inputs.given or self._outputs.given:
            raise BadStateError("padding must be enabled before any input or output is set")
        self._inputs.padded = self._outputs.padded = bool(enable)

    def set_reusable(self, reusable: bool) -> None:
        self._require_preparing()
        self._reusable = bool(reusable)

    def set_measured(self, measure: bool) -> None:
        self._compilation.require_single()
        self._require_preparing()
        self._options["timing"] = bool(measure)

    def set_timeout(self, nanoseconds: int) -> None:
        timeout = self._compilation.timeout_of(nanoseconds)
        self._require_preparing()
        self._options["timeout"] = timeout

    def set_loop_timeout(self, nanoseconds: int) -> None:
        self._require_preparing()
        self._options["loop_timeout"] = nanoseconds / 1e9

    def compute(self, burst: Burst | None = None) -> None:
        self._launch()
        try:
            self._outcome = self._run(burst)
        except BaseException as failure:
            self._outcome = as_error(failure)
            raise

    def _run(self, burst: Burst | None) -> Result:
        """An execution that computes only once, on plain buffers, would gain nothing from a binding."""
        inputs, outputs = self._inputs.arrays(), self._outputs.arrays()
        if self._reusable or burst or inputs is None or outputs is None:
            return self._bound().run_sync(burst=burst.stream if burst else None, **self._options)
        require_apart(self._inputs.footprints, self._outputs.footprints)
        options: RunOptions = {**self._options, "out": outputs}
        return self._net.run_sync(*inputs, **options)

    def compute_in_burst(self, burst: Burst) -> None:
        require(burst.compilation is self._compilation, "the burst is of another compilation")
        if not burst.busy.acquire(blocking=False):
            raise BadStateError("the burst is busy")
        try:
            self.compute(burst)
        finally:
            burst.busy.release()

    def start(self) -> Event:
        return self._start(self._options, None, exported=False)

    def start_after(self, dependencies: Sequence[Event], nanoseconds: int) -> Event:
        options: RunOptions = {**self._options, "after": [each.fence for each in dependencies]}
        if nanoseconds:
            options["fenced_timeout"] = self._compilation.timeout_of(nanoseconds)
        self._require_launchable()
        require(self._outputs.have_whole_shapes(), "with dependencies, every output needs all its dimensions")
        for error in filter(None, (each.fence.error for each in dependencies)):
            raise Error(f"a dependency has failed: {error}")
        exported = all(
            Feature.FENCES.exists_at(step.device.feature_level) for step in self._net.plan.steps[-1:]
        )
        return self._start(options, dependencies, exported=exported)

    def _start(self, options: RunOptions, after: Sequence[Event] | None, *, exported: bool) -> Event:
        self._launch()
        try:
            started = self._bound().start(**options)
        except BaseException as failure:
            self._outcome = as_error(failure)
            raise
        self._started = started, (event := Event(started.fence, after=after, exported=exported))
        return event

    def output_rank(self, index: int) -> int:
        shape, sufficient = self._output(index)
        if not sufficient:
            raise ShortOutput(len(shape))
        return len(shape)

    def output_dimensions(self, index: int) -> Extents:
        shape, sufficient = self._output(index)
        require(shape, f"output {index} is a scalar")
        if not sufficient:
            raise ShortOutput(shape)
        return shape

    def _output(self, index: int) -> tuple[Extents, bool]:
        if isinstance(outcome := self._completed(), InsufficientSizeError):
            answers = list(zip(outcome.shapes, outcome.sufficient, strict=True))
        else:
            answers = [(each.shape, True) for each in self._result()]
        require(0 <= index < len(answers), f"there is no output {index}")
        return answers[index]

    def duration(self, code: int) -> int:
        require(0 <= code < len(DURATIONS), f"there is no duration {code}")
        if (timing := self._result().timing) is None:
            raise BadStateError("the execution was not measured")
        return UNMEASURED if (seconds := timing[code]) is None else round(seconds * 1e9)

    def free(self) -> None:
        if self._launched and self._completed() is None:
            raise BadStateError("the execution is in computation, so it stays")

    def _completed(self) -> Result | Error | None:
        with self._lock:
            if self._started and self._started[1].ends_computation():
                (started, event), self._started = self._started, None
                self._outcome = event.error() or started.wait_sync()
            return self._outcome

    def _result(self) -> Result:
        if not isinstance(outcome := self._completed(), Result):
            raise BadStateError(f"the execution has {'failed' if outcome else 'not completed'}")
        return outcome

    def _require_preparing(self) -> None:
        if self._launched:
            raise BadStateError("the execution has been launched")

    def _require_launchable(self) -> None:
        if self._launched and self._completed() is None:
            raise BadStateError("the execution is in computation")
        if self._launched and not self._reusable:
            raise BadStateError("the execution has completed, and is not reusable")

    def _launch(self) -> None:
        with self._lock:
            self._require_launchable()
            self._launched, self._outcome = True, None

    def _bound(self) -> Binding:
        if self._binding is None:
            require_apart(self._inputs.footprints, self._outputs.footprints)
            self._binding = self._net.bind(*self._inputs.regions(), out=self._outputs.regions())
        return self._binding
