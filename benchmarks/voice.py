"""Times Whisper beside ONNX Runtime, and Silero VAD beside a language model that decodes flat out.

python -m benchmarks.voice [whisper | frames ...]

It needs the `voice` extra, and takes its models as examples/voice_assistant.py does.
"""

import asyncio
import sys
import time
from collections.abc import Callable

import numpy as np
import onnxruntime
import soxr

import nnsched
from benchmarks import decoding
from benchmarks.timing import PAUSE_SECONDS, ratio
from examples.voice_models import (
    LANGUAGE_MODEL,
    Recognizer,
    Voice,
    cache_of,
    exported,
    silero,
    whisper_files,
)
from nnsched.devices import CpuDevice
from nnsched.graph.types import Array

RATE, STEP, CONTEXT, FRAMES, ROUNDS = 16000, 512, 64, 1000, 9
TEXT = (
    "The ferry leaves at half past nine, so we should have breakfast early. "
    "If the weather holds, we can walk along the cliffs and be back before the shops close."
)


async def speech() -> Array:
    async with nnsched.Runtime() as runtime:
        voice = await Voice.open(runtime)
        voice.config["inference"] |= {"noise_scale": 0, "noise_w": 0}
        return soxr.resample(await voice.say(TEXT), voice.rate, RATE)


def peer_of(ours: Recognizer, threads: int) -> Callable[[Array], list[int]]:
    """`Recognizer.tokens` on ONNX Runtime, whose caches stay in its own tensors."""
    options, value = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    encoder, decoder = (onnxruntime.InferenceSession(each, options) for each in whisper_files())
    carry, empty = cache_of(ours.decoder)

    def tokens(features: Array) -> list[int]:
        (heard,), said = encoder.run_with_ort_values(None, {"input_features": value(features)}), []
        feed = {name: value(each) for name, each in empty.items()} | {"encoder_hidden_states": heard}
        while True:
            names = [name for name in carry if not said or "decoder" in name]
            feed["input_ids"] = value(np.array([said[-1:] or ours.opening]))
            feed["use_cache_branch"] = value(np.array([bool(said)]))
            logits, *present = decoder.run_with_ort_values(["logits", *names], feed)
            feed |= zip(map(carry.get, names), present, strict=True)
            if (token := int(logits.numpy()[0, -1, : ours.end + 1].argmax())) == ours.end:
                return said
            said.append(token)

    return tokens


async def whisper() -> None:
    samples = await speech()
    for threads in (1, 2):
        async with nnsched.Runtime([CpuDevice(threads)], strict=True) as runtime:
            ours, times = await Recognizer.open(runtime), []
            features = ours.processor(samples, sampling_rate=RATE, return_tensors="np").input_features
            peer = peer_of(ours, threads)
            for _ in range(ROUNDS):
                time.sleep(PAUSE_SECONDS)
                start, mine, middle = time.perf_counter(), await ours.tokens(features), time.perf_counter()
                theirs = peer(features)
                times.append((middle - start, time.perf_counter() - middle))
        first, second = np.array(times).T
        print(
            f"Threads: {threads}. {len(samples) / RATE:.1f} s of speech give {len(mine)} tokens in "
            f"{1e3 * np.median(first):.0f} ms, and on ONNX Runtime in {1e3 * np.median(second):.0f}: "
            f"a speed-up of {ratio(second, first):.2f}. The texts {'agree' if mine == theirs else 'differ'}."
        )


async def frames() -> None:
    """Latency counts from when the frame's task wakes, and lateness from when the frame was due."""
    samples, tokens = np.resize(await speech(), CONTEXT + FRAMES * STEP), 0
    async with nnsched.Runtime(strict=True) as runtime:
        detector = await runtime.compile(silero(), shapes={"input": (1, CONTEXT + STEP)})
        begin = decoding.ours(await runtime.compile(exported(LANGUAGE_MODEL)), priority=nnsched.Priority.LOW)

        async def decode() -> None:
            nonlocal tokens
            while True:
                await decoding.greedy(begin, 200)
                tokens += 200

        busy, stream, times = (
            asyncio.create_task(decode()),
            detector.burst({"stateN": "state"}, ["output"]),
            [],
        )
        start = time.monotonic()
        for frame in range(FRAMES):
            await asyncio.sleep((due := start + (frame + 1) * STEP / RATE) - time.monotonic())
            woken, window = time.monotonic(), samples[None, frame * STEP :][:, : CONTEXT + STEP]
            await stream.run({"input": window, "sr": RATE}, priority=nnsched.Priority.HIGH)
            times.append(time.monotonic() - np.array([woken, due]))
        busy.cancel()
    latency, lateness = 1e3 * np.array(times).T
    print(
        f"Beside {tokens / (FRAMES * STEP / RATE):.0f} tokens a second, "
        f"{np.sum(lateness > 1e3 * STEP / RATE)} of {FRAMES} frames are late. From the call, the median is "
        f"{np.median(latency):.2f} ms and the p99 {np.percentile(latency, 99):.2f}. "
        f"From when a frame is due, the p99 is {np.percentile(lateness, 99):.2f}."
    )


if __name__ == "__main__":
    parts = {each.__name__: each for each in (whisper, frames)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        asyncio.run(parts[name]())
