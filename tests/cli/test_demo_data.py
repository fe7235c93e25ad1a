from importlib.resources import files

import numpy as np

import nnsched
from nnsched.devices import CpuDevice, SimulatedDevice
from tests.tflite_files import run_litert

FOLDER = files("nnsched.cli") / "demo_data"


async def test_the_demo_model_spans_three_devices_and_agrees_with_litert():
    data, samples = (FOLDER / "digits.tflite").read_bytes(), np.load(FOLDER / "digits.npz")
    assert len(data) < 200_000
    devices = [SimulatedDevice(FOLDER / "hidl-1.0.toml"), SimulatedDevice("aidl-4"), CpuDevice()]
    async with nnsched.Runtime(devices, strict=True) as runtime:
        net = await runtime.compile(nnsched.load(data), placement="android")
        assert [step.device.name for step in net.plan.steps] == ["hidl-1.0", "aidl-4", "cpu", "hidl-1.0"]
        for image, label in zip(samples["images"], samples["labels"], strict=True):
            (scores,) = await net.run(image[None])
            assert scores.argmax() == label
            np.testing.assert_allclose(scores, run_litert(data, [image[None]])[0], atol=1e-5)
