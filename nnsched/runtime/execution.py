"""The handle of a run that was started, and its outputs before they exist."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, cast

from nnsched.core.errors import BadDataError, CancelledError
from nnsched.core.fence import Fence
from nnsched.devices.interface import Slot
from nnsched.graph.types import Array, TensorType
from nnsched.plan.plan import Fallback
from nnsched.runtime.run import Run
from nnsched.runtime.tensors import Named, Result
from nnsched.runtime.timing import timing_of


@dataclass(slots=True, eq=False)
class PendingOutput:
    """An output that may not have been computed yet. A run that takes it as an input waits for it."""

    fence: Fence
    type: TensorType
    slot: Slot

    def __array__(self, *_: object, **__: object) -> NoReturn:
        """Numpy would otherwise make an array of one object."""
        raise BadDataError("a pending output is only for passing to a run; await its execution for the array")

    def __repr__(self) -> str:
        return f"<PendingOutput {self.type}>"


class Execution:
    """Any number of tasks may await it. Cancelling one of them, or dropping it, leaves it running."""

    __slots__ = ("__weakref__", "_fallbacks", "_run", "fence", "outputs")

    def __init__(self, run: Run, outputs: Named[PendingOutput], fallbacks: tuple[Fallback, ...]) -> None:
        self._run, self._fallbacks = run, fallbacks
        self.fence: Fence = run.fence
        self.outputs = outputs

    def done(self) -> bool:
        return self.fence.done()

    def cancel(self) -> None:
        """Stops the run and all that depends on it, unless it has ended. Its fence tells when it has."""
        self._run.abort(CancelledError(f"{self._run.name}: the execution was cancelled"))

    def wait_sync(self, timeout: float | None = None) -> Result:
        """Blocks for the result. If the timeout passes first, the run goes on."""
        self.fence.wait_sync(timeout)
        return self._result()

    def __await__(self) -> Generator[Any, None, Result]:
        yield from self.fence.wait().__await__()
        return self._result()

    def _result(self) -> Result:
        for output in self.outputs:
            if (slot := output.slot).buffer and slot.array is not None:
                output.slot = Slot(slot.array, slot.padding)  # The caller may now change the array.
        arrays = arrays_of([output.slot for output in self.outputs])
        return result_of(self._run, arrays, self.outputs.names, self._fallbacks)

    def __repr__(self) -> str:
        return f"<Execution of {self._run.name!r}: {'done' if self.done() else 'pending'}>"


def result_of(
    run: Run, arrays: list[Array], names: tuple[str, ...], fallbacks: tuple[Fallback, ...]
) -> Result:
    result = Result(arrays, names, (*fallbacks, *run.fallbacks) if run.fallbacks else fallbacks)
    if extras := run.extras:
        for at, given in extras.results.items():
            arrays[at] = given
        if extras.timed and run.fence.record:
            result.timing = timing_of(run.fence.record.steps)
    return result


def arrays_of(outputs: Sequence[Slot]) -> list[Array]:
    """Of a run that has succeeded."""
    return cast("list[Array]", [slot.array for slot in outputs])
