"""Processes that compile kernels side by side, so that a cold start uses every core and leaves the GIL free.

They are plain interpreters on pipes. Those of `multiprocessing` would import the user's main module again.
"""

import pickle
import queue
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from pathlib import Path

from nnsched.core.cores import usable_cores

_MOST_PROCESSES = 8
"""Each takes some 200 MB, and a second to start."""
_QUIET_SECONDS = 1.5
_PROGRAM = """
import pickle, sys, types
sys.path[:], folder = pickle.load(sys.stdin.buffer)
sys.modules["nnsched"] = package = types.ModuleType("nnsched")  # The runtime is not needed here.
package.__path__ = [folder]
answers, sys.stdout = sys.stdout.buffer, sys.stderr
while True:
    pickle.dump(pickle.load(sys.stdin.buffer)(), answers)
    answers.flush()
"""

Build = Callable[[], bytes | None]
"""It is pickled to a process, and gives object code there."""


def can_start() -> bool:
    """A program that embeds Python may have itself as the executable."""
    return Path(sys.executable or "").name.lower().startswith("python") and not getattr(sys, "frozen", False)


class Builders:
    """Starts a process only when there is work for it. `close` ends them all, even in the midst of that."""

    def __init__(self) -> None:
        self._threads = futures.ThreadPoolExecutor(min(usable_cores(), _MOST_PROCESSES), "nnsched compile")
        self._results: dict[str, futures.Future[bytes | None]] = {}
        self._processes: list[subprocess.Popen[bytes]] = []
        self._idle = queue.SimpleQueue[subprocess.Popen[bytes]]()
        self._begun, self._shown, self._is_closed = time.monotonic(), "", False

    def submit(self, name: str, build: Build) -> None:
        if name not in self._results:
            self._results[name] = self._threads.submit(self._ask, build)

    def result(self, name: str, pause: Callable[[], None]) -> bytes | None:
        """None if the process failed in any way. `pause` may raise, to give up."""
        while futures.wait([self._results[name]], 0.01).not_done:
            pause()
            if time.monotonic() > self._begun + _QUIET_SECONDS:
                done = sum(each.done() for each in self._results.values())
                self._show(f"nnsched is compiling kernels for its cache: {done} of {len(self._results)}")
        return None if self._results[name].exception() else self._results[name].result()

    def _ask(self, build: Build) -> bytes | None:
        request = pickle.dumps(build)
        try:
            process = self._idle.get_nowait()
        except queue.Empty:
            request = pickle.dumps((sys.path, str(Path(__file__).parents[2]))) + request
            command = [sys.executable, "-P", "-c", _PROGRAM]
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
            self._processes.append(process)
        if self._is_closed:
            return None
        assert process.stdin
        assert process.stdout
        process.stdin.write(request)
        process.stdin.flush()
        code: bytes | None = pickle.load(process.stdout)
        self._idle.put(process)
        return code

    def _show(self, line: str) -> None:
        """On a terminal only, and in place."""
        if line != self._shown and sys.stderr and sys.stderr.isatty():
            print(f"\r{line:{len(self._shown)}}\r", end="", file=sys.stderr, flush=True)
        self._shown = line

    def close(self) -> None:
        self._is_closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in list(self._processes):
            process.kill()
        self._threads.shutdown()
        for process in self._processes:
            with suppress(OSError), process:
                process.kill()
        self._show("")
