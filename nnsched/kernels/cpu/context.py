"""What all the programs and command buffers of one step share."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from nnsched.kernels.cpu.commands import IDLE_FRAME_BYTES, FramePool
from nnsched.kernels.cpu.profile import Profile
from nnsched.kernels.lowering.constants import Constants
from nnsched.memory.blocks import Strategy

MAX_BYTES = 56 << 20
"""For all that a step keeps for the shapes that it has met since it was compiled, idle arenas included."""


class Budget:
    """Makes the oldest entries of a step's caches go, once they take too much memory together."""

    def __init__(self, limit: int = MAX_BYTES - IDLE_FRAME_BYTES) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self._entries = deque[tuple[int, Callable[[], object]]]()
        self.used_bytes = 0

    def charge(self, size: int, evict: Callable[[], object]) -> None:
        """The newest entry stays, however large it is."""
        with self._lock:
            while self._entries and self.used_bytes + size > self._limit:
                freed, oldest = self._entries.popleft()
                self.used_bytes -= freed
                oldest()
            self._entries.append((size, evict))
            self.used_bytes += size


@dataclass(frozen=True)
class Context:
    threads: int
    packing: Strategy
    constants: Constants = field(default_factory=Constants)
    frames: FramePool = field(default_factory=FramePool)
    budget: Budget = field(default_factory=Budget)
    profile: Profile | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Held while lowering, which changes the constants."""
