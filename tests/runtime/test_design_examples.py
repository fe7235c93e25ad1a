"""The two uses that the API was designed around."""

import threading

import numpy as np
from PIL import Image

import nnsched
from nnsched.devices import CpuDevice, SimulatedDevice
from tests.data import data_path
from tests.fakes import floats, plus_one, three_steps


async def test_mobilenet_splits_around_what_an_old_driver_lacks():
    model = nnsched.load(data_path("models", "mobilenet_v2_f32.tflite"))
    picture = Image.open(data_path("models", "inputs", "grace_hopper.png")).convert("RGB")
    image = np.asarray(picture.resize((224, 224), Image.Resampling.BILINEAR), np.float32)[None] / 127.5 - 1
    async with nnsched.Runtime([SimulatedDevice("hidl-1.0"), CpuDevice(threads=2)]) as runtime:
        net = await runtime.compile(model, placement="android")
        (scores,) = await net.run(image)
    assert scores.argmax() == 653
    assert [step.device.name for step in net.plan.steps] == ["hidl-1.0", "cpu", "hidl-1.0"]
    assert net.inputs[0].preference == nnsched.MemoryPreference(alignment=64, padding=1)
    async with nnsched.Runtime([SimulatedDevice("aidl-1")]) as runtime:
        assert (await runtime.compile(model)).inputs[0].preference == nnsched.MemoryPreference(64, 64)


async def test_a_pending_output_is_a_dependency():
    async with nnsched.Runtime([SimulatedDevice("hidl-1.0"), CpuDevice(threads=2)]) as runtime:
        encoder, decoder = await runtime.compile(three_steps()), await runtime.compile(plus_one())
        ready = nnsched.Fence()
        first = encoder.start(floats(1, 2, 3), after=[ready])
        second = decoder.start(first.outputs[0], priority=nnsched.Priority.HIGH, timeout=20)
        assert not first.done()
        threading.Thread(target=ready.signal).start()
        (mask,) = await second
    assert mask.tolist() == [5, 7, 9]
