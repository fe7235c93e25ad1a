"""Runs one random graph on the reference and the CPU, and holds the results against its peer's."""

from contextlib import closing, contextmanager

import numpy as np

import nnsched
from nnsched.devices import CpuDevice, ReferenceDevice
from tests.differential import onnx_graphs, tflite_graphs

FORMATS = {"onnx": onnx_graphs.generate, "tflite": tflite_graphs.generate}


@contextmanager
def open_runtimes():
    with (
        nnsched.Runtime([ReferenceDevice()], strict=True) as reference,
        nnsched.Runtime([CpuDevice(threads=1)], strict=True) as cpu,
    ):
        yield {"reference": reference, "cpu": cpu}


def disagreement(format_, seed, runtimes):
    """What went wrong, followed by the shortest start of the graph that goes wrong, or None."""
    trace = FORMATS[format_](seed)
    if not _fault(trace, runtimes, tells_shapes=seed % 2):
        return None
    for shorter in [*map(trace.as_far_as, trace.steps), trace]:
        if found := _fault(shorter, runtimes, tells_shapes=seed % 2):
            return f"{format_} {seed}, {found}\n{shorter}"
    return f"{format_} {seed} differed once, but not again\n{trace}"


def _fault(trace, runtimes, tells_shapes):
    feeds = [[value.arrays[run] for value in trace.inputs] for run in range(trace.runs)]
    where, shapes = "load", [array.shape for array in feeds[0]] if tells_shapes else None
    try:
        model = nnsched.load(trace.file())
        for where, runtime in runtimes.items():
            with closing(runtime.compile_sync(model, shapes=shapes)) as net:
                for run, feed in enumerate(feeds):
                    if complaint := trace.complaint(run, list(map(np.asarray, net.run_sync(*feed)))):
                        return f"{where}, run {run}: {complaint}"
    except Exception as error:  # A long run should outlast a crash, and name its seed.
        return f"{where}: {error!r}"
    return None
