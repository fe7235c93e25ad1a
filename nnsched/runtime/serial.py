"""Keeps the runs of one step apart, on a device without ASYNC_EXECUTION."""

from collections.abc import Sequence
from functools import partial

from nnsched.core.errors import Error, as_error
from nnsched.core.fence import Fence, all_of
from nnsched.devices.interface import PreparedStep, Request
from nnsched.runtime.turnstile import Turnstile


class SerialStep(PreparedStep):
    """A request queues only once its fences have signalled: holding the turn, it might wait for the next."""

    def __init__(self, inner: PreparedStep) -> None:
        self._inner, self._turnstile = inner, Turnstile()
        self.preference, self.interpreted = inner.preference, inner.interpreted

    def submit(self, request: Request, wait_for: Sequence[Fence]) -> Fence:
        done, ready = Fence(), all_of(wait_for)

        def stop(fence: Fence) -> None:
            ready.settle(fence.error)

        def queue(_: Fence) -> None:
            request.stop.remove_callback(stop)
            if ready.error is not None:
                done.settle(ready.error)
            else:
                self._turnstile.enter(request).add_callback(partial(self._take_turn, request, done))

        request.stop.add_callback(stop)
        ready.add_callback(queue)
        return done

    def _take_turn(self, request: Request, done: Fence, turn: Fence) -> None:
        def leave(error: Error | None) -> None:
            self._turnstile.leave()
            done.settle(error)

        if turn.error is not None:
            done.settle(turn.error)
            return
        try:
            self._inner.submit(request, ()).add_callback(lambda fence: leave(fence.error))
        except Exception as failure:
            leave(as_error(failure))

    def close(self) -> None:
        self._inner.close()
