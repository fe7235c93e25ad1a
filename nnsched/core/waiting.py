"""Ways to wait that work alike on asyncio and trio, and under anyio's cancel scopes."""

import asyncio
import sys
import types
from collections.abc import Awaitable, Generator
from contextlib import AbstractContextManager, nullcontext, suppress

from nnsched.core.errors import Error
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


async def outlast(done: Fence, interruption: BaseException) -> None:
    """Waits for work that must not outlive a task which has been interrupted, whatever cancels it again.

    `Task.cancel` and `asyncio.timeout` pass through any shield, so they are caught and put off.
    """
    if isinstance(interruption, GeneratorExit):  # The coroutine is being closed, and may not await again.
        with suppress(Error):
            done.wait_sync()
        return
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
