"""Ways to wait that work alike on asyncio and trio, and under anyio's cancel scopes."""

import asyncio
import sys
import types
from collections.abc import Awaitable, Callable, Generator
from contextlib import AbstractContextManager, nullcontext, suppress

from nnsched.core.errors import CancelledError, Error
from nnsched.core.fence import Fence


def checkpoint() -> Awaitable[None]:
    """Lets the event loop run other tasks once, and delivers a cancellation that is due."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        import trio

        return trio.lowlevel.checkpoint()
    return _yield_once()


@types.coroutine
def _yield_once() -> Generator[None, None, None]:
    yield


async def give_up(done: Fence, stop: Callable[[Error], object], interruption: BaseException) -> None:
    """For a wait that was interrupted, on work that must not outlive it: stops the work and sees it end."""
    if isinstance(interruption, GeneratorExit):  # The coroutine is being closed, and may not await again.
        give_up_sync(done, stop)
    elif not done.done():
        stop(CancelledError("the task that waited for it was cancelled"))
        await _outlast(done)
    else:
        _ = done.error  # The caller has lost interest, so a failure that came just before is not logged.


def give_up_sync(done: Fence, stop: Callable[[Error], object]) -> None:
    if not done.done():
        stop(CancelledError("the wait for it was interrupted"))
        with suppress(Error):
            done.wait_sync()


async def _outlast(done: Fence) -> None:
    """`Task.cancel` and `asyncio.timeout` pass through any shield, so they are caught and put off."""
    put_off = None
    with _shield():
        while not done.done():
            try:
                with suppress(Error):
                    await done.wait()
            except asyncio.CancelledError as cancellation:
                put_off = cancellation
    if put_off is not None:
        raise put_off


def _shield() -> AbstractContextManager[object]:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        import trio

        return trio.CancelScope(shield=True)
    if "anyio" not in sys.modules:  # Then none of its scopes is around us, and the import is saved.
        return nullcontext()
    import anyio

    return anyio.CancelScope(shield=True)
