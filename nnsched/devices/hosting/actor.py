"""A driver as a Ray actor. Its methods are coroutines, so that a stop is heard while a run goes on."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnsched.devices.hosting.driver import Driver
from nnsched.devices.hosting.messages import Failure, Terms
from nnsched.devices.interface import Slot
from nnsched.graph.types import Array, Extents


class DriverActor:
    def __init__(self) -> None:
        self._driver = Driver()

    async def call(self, method: str, data: bytes, stored: Sequence[Any]) -> tuple[Failure | None, Any]:
        arrays = await asyncio.gather(*stored)
        return await asyncio.to_thread(self._driver.call, method, data, arrays)

    async def run(
        self,
        number: int,
        terms: Terms,
        inputs: Sequence[Array | None],
        forms: Sequence[tuple[Extents, str] | None],
    ) -> tuple[Failure | None, Any]:
        loop = asyncio.get_running_loop()
        replied: asyncio.Future[tuple[Failure | None, Any]] = loop.create_future()

        def reply(*answer: Any) -> None:
            loop.call_soon_threadsafe(replied.set_result, answer)

        given = [Slot(None if each is None else np.require(each, requirements="CA")) for each in inputs]
        outputs = [Slot(None if form is None else np.empty(*form)) for form in forms]
        self._driver.run(number, terms, given, outputs, (), reply)
        failure, outcome = await replied
        return failure, outcome if failure else (*outcome[:-1], [slot.array for slot in outputs])

    async def tell(self, method: str, *arguments: int) -> None:
        getattr(self._driver, method)(*arguments)

    async def close(self) -> tuple[None, None]:
        return None, await asyncio.to_thread(self._driver.close)

    async def live(self) -> None:
        """Never returns, so Ray fails the call as soon as the actor is lost, even if that is idle."""
        await asyncio.Event().wait()
