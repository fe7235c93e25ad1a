"""An event is a fence, with what C may do with it."""

from collections.abc import Sequence
from contextlib import suppress

from nnsched.core.errors import Error, ResultCode, require
from nnsched.core.fence import Fence
from nnsched.ndk.handles import Handled

_BLURRED = ResultCode.OUT_OF_MEMORY, ResultCode.UNMAPPABLE, ResultCode.DEAD_OBJECT
"""After startCompute, Android reports these as OP_FAILED."""


class Event(Handled):
    def __init__(self, fence: Fence, *, after: Sequence["Event"] | None = (), exported: bool = True) -> None:
        """`after` is None for an event from startCompute."""
        self.fence, self._exported = fence, exported
        self._after = None if after is None else [each.fence for each in after]
        self._waited = False

    @classmethod
    def from_descriptor(cls, fd: int) -> "Event":
        require(fd > 0, f"{fd} is no fence's descriptor")
        return cls(Fence.from_fd(fd))

    def descriptor(self) -> int:
        require(self._exported, "this event has no sync fence")
        return self.fence.to_fd()

    def wait(self) -> None:
        self.free()
        if error := self.error():
            raise error.within("the event failed")

    def free(self) -> None:
        with suppress(Error):
            self.fence.wait_sync()
        self._waited = True

    def ends_computation(self) -> bool:
        """A fenced execution is in computation until its event has been waited for."""
        return self.fence.done() if self._after is None else self._waited

    def error(self) -> Error | None:
        if (error := self.fence.error) is None:
            return None
        if self._after is None:
            return Error(str(error)) if error.code in _BLURRED else error
        # The code, and the shapes, of a dependency's failure would mislead.
        return Error(str(error)) if any(fence.error for fence in self._after) else error
