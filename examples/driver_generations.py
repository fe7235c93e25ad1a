"""Shows how Android would split one classifier on each generation of driver, and what memory it prefers.

python examples/driver_generations.py MODEL.tflite PICTURE

The model is as for classify.py. The drivers are simulated, and their answers are real.
"""

import asyncio
import sys

from classify import pixels_for

import nnsched
from nnsched.devices import CpuDevice, SimulatedDevice

DRIVERS = "hidl-1.0", "hidl-1.1", "hidl-1.2", "hidl-1.3", "aidl-1", "aidl-4"


async def main(path: str, picture: str) -> None:
    model = nnsched.load(path)
    print(f"{'driver':10}{'class':7}{'input':10}{'output':10}steps (operations)")
    for driver in DRIVERS:
        async with nnsched.Runtime([SimulatedDevice(driver), CpuDevice()]) as runtime:
            net = await runtime.compile(model, placement="android")
            buffers = net.allocate()  # One pool, laid out by the preferences.
            buffers.inputs[0][...] = pixels_for(net.inputs[0], picture)
            await net.run(*buffers.inputs, out=buffers.outputs)
        preferences = (each[0].preference for each in (net.inputs, net.outputs))
        pairs = "".join(f"({each.alignment}, {each.padding})".ljust(10) for each in preferences)
        steps = ", ".join(f"{step.device.name} ({len(step.operations)})" for step in net.plan.steps)
        print(f"{driver:10}{buffers.outputs[0].argmax():<7}{pairs}{steps}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        asyncio.run(main(*sys.argv[1:]))
    except (nnsched.Error, OSError) as error:
        sys.exit(str(error))
