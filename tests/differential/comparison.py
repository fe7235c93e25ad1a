"""Runs one random graph on the reference and the CPU, and holds the results against its peer's."""

import tempfile
from contextlib import closing, contextmanager
from functools import partial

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
    options = {"tells_shapes": seed % 2, "is_cached": seed % 3 == 0}
    if not _fault(trace, runtimes, **options):
        return None
    for shorter in [*map(trace.as_far_as, trace.steps), trace]:
        if found := _fault(shorter, runtimes, **options):
            return f"{format_} {seed}, {found}\n{shorter}"
    return f"{format_} {seed} differed once, but not again\n{trace}"


def _from_cache(compile_, file):
    with tempfile.TemporaryDirectory() as folder:
        compile_(file, cache=folder).close()
        return compile_(file, cache=folder)


def _fault(trace, runtimes, tells_shapes, is_cached):
    feeds = [[value.arrays[run] for value in trace.inputs] for run in range(trace.runs)]
    where, shapes = "load", [array.shape for array in feeds[0]] if tells_shapes else None
    try:
        model = nnsched.load(trace.file())
        for where, runtime in runtimes.items():
            compile_ = partial(runtime.compile_sync, shapes=shapes)
            net = _from_cache(compile_, trace.file()) if is_cached and where == "cpu" else compile_(model)
            with closing(net):
                for run, feed in enumerate(feeds):
                    if complaint := trace.complaint(run, list(map(np.asarray, net.run_sync(*feed)))):
                        return f"{where}, run {run}: {complaint}"
    except Exception as error:  # A long run should outlast a crash, and name its seed.
        return f"{where}: {error!r}"
    return None
