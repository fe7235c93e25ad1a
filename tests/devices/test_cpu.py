import sys
import time

import numpy as np

from nnsched import Fence, Runtime, Trace
from nnsched.devices import CpuDevice
from tests.fakes import PATIENCE, floats, plus_one


def test_a_fenced_chain_is_computed_while_another_thread_keeps_the_gil():
    with Runtime([CpuDevice(1)]) as runtime:
        net, go, last = runtime.compile_sync(plus_one()), Fence(), np.zeros(3, np.float32)
        execution = net.start(floats(0, 0, 0), after=[go])
        for _ in range(18):
            execution = net.start(execution.outputs[0])
        execution = net.start(execution.outputs[0], out=[last])
        interval, end = sys.getswitchinterval(), time.monotonic() + PATIENCE
        sys.setswitchinterval(10 * PATIENCE)
        try:
            go.signal()
            while not last[0] and time.monotonic() < end:
                pass
            was_reported = execution.done()
        finally:
            sys.setswitchinterval(interval)
        assert (last[0], was_reported) == (20, False)
        assert execution.wait_sync(PATIENCE)[0].tolist() == [20] * 3


def test_a_trace_tells_when_the_pool_began_a_step():
    with Runtime([CpuDevice(1)]) as runtime:
        runtime.compile_sync(plus_one()).run_sync(floats(1, 2, 3), trace=(trace := Trace()))
    ((step,),) = (run.steps for run in trace.runs)
    assert step.submitted <= step.started <= step.ended
