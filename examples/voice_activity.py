"""Finds speech in several calls at once, each with its own state, while a background model fills the CPU.

python examples/voice_activity.py silero_vad.onnx BACKGROUND_MODEL CALL.wav [CALL.wav ...]

silero_vad.onnx is in the `silero-vad` package, and needs nnsched's `onnx` extra. The background model is
any that takes zeros. The calls are 16-bit mono at 16 kHz, and are played in real time.
"""

import asyncio
import sys
import wave

import numpy as np

import nnsched

RATE, STEP, CONTEXT = 16000, 512, 64


def samples_of(path: str) -> np.ndarray:
    with wave.open(path) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, RATE):
            raise ValueError(f"{path} is not 16-bit mono at {RATE} Hz")
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


async def listen(detector: nnsched.Net, caller: int, path: str) -> None:
    samples, speaking = np.pad(samples_of(path), (CONTEXT, 0)), False
    async with detector.burst(carry={"stateN": "state"}) as stream:
        for start in range(0, len(samples) - CONTEXT - STEP + 1, STEP):
            await asyncio.sleep(STEP / RATE)
            window = samples[None, start : start + CONTEXT + STEP]
            result = await stream.run({"input": window, "sr": RATE}, priority=nnsched.Priority.HIGH)
            if (result["output"].item() > 0.5) != speaking:
                speaking = not speaking
                print(f"caller {caller} {'starts' if speaking else 'stops'} at {start / RATE:.2f} s")


async def keep_busy(net: nnsched.Net) -> None:
    while True:
        await net.run(*net.allocate().inputs, priority=nnsched.Priority.LOW)


async def main(model: str, background_model: str, *calls: str) -> None:
    async with nnsched.Runtime() as runtime:
        detector = await runtime.compile(model, shapes={"input": (1, CONTEXT + STEP)})
        background = await runtime.compile(background_model)
        busy = asyncio.create_task(keep_busy(background))
        try:
            await asyncio.gather(*(listen(detector, *each) for each in enumerate(calls)))
        finally:
            busy.cancel()
        print(f"{runtime.statistics().models[background.name].succeeded} background runs")


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    try:
        asyncio.run(main(*sys.argv[1:]))
    except (nnsched.Error, OSError, ValueError, EOFError, wave.Error) as error:
        sys.exit(str(error))
