"""A device that a test steers and observes from another process, through the files in a folder."""

import ctypes
import json
import os
import time
from pathlib import Path

import numpy as np

import nnsched
from nnsched.devices import BlockingDevice, BlockingStep, Costs, Kind, Performance
from nnsched.ops.reference import run_graph

HOLD, REFUSE, CRASH, FREEZE = -1, -2, -3, -4
"""First elements of an input that make it wait while "hold" exists, raise, die, or hang with the GIL."""


class Puppet(BlockingDevice):
    costs = Costs(dict.fromkeys(Kind, Performance(0.01)))

    def __init__(self, folder):
        super().__init__("puppet")
        self.folder = Path(folder)

    def note(self, event, **facts):
        with (self.folder / "journal").open("a") as file:
            file.write(json.dumps({"event": event, "pid": os.getpid(), **facts}) + "\n")

    def open(self):
        super().open()
        self.note("open")

    def close(self):
        self.note("close")
        super().close()

    def supports(self, graph):
        return ["it dislikes ABS" if each.kind == "ABS" else None for each in graph.operations]

    def prepare(self, graph, options):
        if (self.folder / "freeze").exists():
            freeze()
        cached = options.cache and options.cache.load()
        if options.cache:
            options.cache.store(b"compiled")
        self.note("prepare", cached=cached and cached.decode())
        return Step(self, graph)


class Step(BlockingStep):
    preference = nnsched.MemoryPreference(1024, 256)

    def __init__(self, device, graph):
        super().__init__(device)
        self.graph = graph

    def submit(self, request, wait_for):
        done = super().submit(request, wait_for)
        self.device.note("submit", pending=sum(not each.done() for each in wait_for))
        return done

    def execute(self, request):
        inputs, note = [slot.array for slot in request.inputs], self.device.note
        first = float(next(inputs[0].flat, 0))
        note(
            "run",
            first=first,
            priority=request.priority,
            seconds=request.deadline and request.deadline - time.monotonic(),
            layout=[(each.array.ctypes.data % 1024, each.padding) for each in request.inputs],
        )
        while first == HOLD and (self.device.folder / "hold").exists():
            if request.stop.done():
                note("stopped")
                request.checkpoint()
            time.sleep(0.005)
        if first == REFUSE:
            raise nnsched.BadDataError("an index is déplacé")
        if first == CRASH:
            os._exit(3)
        if first == FREEZE:
            self.device.note("frozen")
            freeze()
        request.hardware_seconds = 0.125 if request.timed else None
        for slot, result in zip(request.outputs, run_graph(self.graph, inputs), strict=True):
            slot.fill(np.asarray(result))

    def close(self):
        self.device.note("free")


def freeze():
    ctypes.PyDLL(None).sleep(3600)


class Journal:
    def __init__(self, folder):
        self.folder = folder
        (folder / "journal").touch()

    def events(self, event):
        lines = (self.folder / "journal").read_text().split("\n")[:-1]
        return [each for each in map(json.loads, lines) if each["event"] == event]

    def wait(self, event, count=1):
        until(lambda: len(self.events(event)) >= count)
        return self.events(event)[count - 1]

    def hold(self):
        (self.folder / "hold").touch()

    def let_go(self):
        (self.folder / "hold").unlink(missing_ok=True)


def until(condition, patience=90):
    end = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.005)


def is_gone(pid):
    """One that is not our child may wait a while to be reaped, but holds nothing meanwhile."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True
