"""Times a language model's prompt and tokens beside ONNX Runtime and its GenAI library, interleaved.

python -m benchmarks.decoding MODEL.onnx [--threads N ...] [--rounds N] [--long] [--memory]

The model is a decoder with a cache, as Optimum or GenAI's builder exports it:

optimum-cli export onnx -m HuggingFaceTB/SmolLM2-135M-Instruct --task text-generation-with-past FOLDER
python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -o FOLDER -p int4 -e cpu

GenAI takes part if its genai_config.json lies beside the model, and then onnxruntime-genai must be installed.
All contenders are fed the tokens that ONNX Runtime picks, since near-ties can flip at 4 bits.
"""

import argparse
import asyncio
import json
import multiprocessing
import resource
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

import nnsched
from benchmarks.timing import PAUSE_SECONDS, ratio
from nnsched.devices import CpuDevice
from nnsched.graph.types import Array
from nnsched.kernels.cpu.layers.narrowing import narrowest
from nnsched.kernels.cpu.profile import bytes_per_second
from nnsched.kernels.simd.access import size_of

PROMPT, LONG_CONTEXT, TOKENS = 256, 2000, 24
STORY = [6403, 1980, 253, 655, 28, 665, 436, 253, 1838, 8180, 3365, 14176, 30]
"""SmolLM2's tokens for the start of a story."""

Step = Callable[[Sequence[int]], Awaitable[Array]]
"""Feeds a conversation some tokens, and gives the logits that follow the last."""
Contender = Callable[[], Step]


def feed_for(tokens: Sequence[int], seen: int, inputs: Mapping[str, object]) -> dict[str, Array]:
    feed = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, seen + len(tokens)), np.int64)}
    if "position_ids" in inputs:
        feed["position_ids"] = np.arange(seen, seen + len(tokens))[None]
    return feed


def empty_past(inputs: Mapping[str, nnsched.TensorInfo]) -> dict[str, Array]:
    pasts = (info for name, info in inputs.items() if name.startswith("past"))
    return {info.name: np.empty((1, info.shape[1], 0, info.shape[3]), info.dtype) for info in pasts}


def ours(net: nnsched.Net, priority: nnsched.Priority = nnsched.Priority.MEDIUM) -> Contender:
    inputs = {each.name: each for each in net.inputs}
    carry = {name.replace("past_key_values", "present"): name for name in empty_past(inputs)}

    def begin() -> Step:
        burst, seen = net.burst(carry, outputs=["logits"]), 0

        async def step(tokens: Sequence[int]) -> Array:
            nonlocal seen
            feed = feed_for(tokens, seen, inputs) | ({} if seen else empty_past(inputs))
            (logits,) = await burst.run(feed, priority=priority)
            seen += len(tokens)
            return logits[0, -1]

        return step

    return begin


def onnx_runtime(path: Path, threads: int, inputs: Mapping[str, nnsched.TensorInfo]) -> Contender:
    """The cache stays in its own tensors, so it is not copied to numpy and back."""
    import onnxruntime  # The process that measures our memory does without it.

    options, value = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session, empty = onnxruntime.InferenceSession(path, options), empty_past(inputs)
    names = ["logits", *(name.replace("past_key_values", "present") for name in empty)]

    def begin() -> Step:
        past, seen = {name: value(each) for name, each in empty.items()}, 0

        async def step(tokens: Sequence[int]) -> Array:
            nonlocal past, seen
            feed = {name: value(each) for name, each in feed_for(tokens, seen, inputs).items()}
            logits, *present = session.run_with_ort_values(names, feed | past)
            past, seen = dict(zip(empty, present, strict=True)), seen + len(tokens)
            return logits.numpy()[0, -1]

        return step

    return begin


def genai(folder: Path, threads: int) -> Contender:
    import onnxruntime_genai

    config = onnxruntime_genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = onnxruntime_genai.Model(config)

    def begin() -> Step:
        parameters = onnxruntime_genai.GeneratorParams(model)
        parameters.set_search_options(max_length=LONG_CONTEXT + 2 * TOKENS)
        generator = onnxruntime_genai.Generator(model, parameters)

        async def step(tokens: Sequence[int]) -> Array:
            generator.append_tokens(np.int32(tokens))
            return generator.get_logits()[0, -1]

        return step

    return begin


async def greedy(contender: Contender, count: int) -> list[int]:
    step, tokens = contender(), list(STORY)
    for at in range(count):
        tokens.append(int((await step(tokens[-1:] if at else tokens)).argmax()))
    return tokens


async def logits_of(contender: Contender, tokens: Sequence[int]) -> Array:
    step = contender()
    first = await step(STORY)
    return np.array([first, *[await step([each]) for each in tokens[len(STORY) : -1]]])


async def seconds(step: Step, pieces: Sequence[Sequence[int]]) -> float:
    """The median for a piece."""
    time.sleep(PAUSE_SECONDS)
    clock = [time.perf_counter()]
    for piece in pieces:
        await step(piece)
        clock.append(time.perf_counter())
    return float(np.median(np.diff(clock)))


async def filled(contender: Contender, text: Sequence[int]) -> Step:
    step = contender()
    for start in range(0, len(text), PROMPT // 2):
        await step(text[start : start + PROMPT // 2])
    return step


def weight_bytes(path: Path) -> int:
    """What a token must read, as the CPU keeps it. That leaves out tables from which it only takes a row."""
    graph = nnsched.load(path).graph
    reads = (
        each.reads for each in graph.operations if "GATHER" not in each.kind and "ROTARY" not in each.kind
    )
    values = [value for at in set().union(*reads) if (value := graph.tensors[at].value) is not None]
    return sum(
        each.size * size_of(narrowest(each)) if each.dtype == np.float32 else each.nbytes for each in values
    )


async def compare(path: Path, threads: int, rounds: int, long_context: bool) -> None:
    async with nnsched.Runtime([CpuDevice(threads)], strict=True) as runtime:
        net = await runtime.compile(path)
        peer = onnx_runtime(path, threads, {each.name: each for each in net.inputs})
        contenders = {"nnsched": ours(net), "ONNX Runtime": peer}
        if path.with_name("genai_config.json").exists():
            contenders["GenAI"] = genai(path.parent, threads)
        tokens = await greedy(peer, 40)
        mine, theirs = [await logits_of(each, tokens) for each in (contenders["nnsched"], peer)]
        print(
            f"\nThreads: {threads}. {np.sum(mine.argmax(1) == theirs.argmax(1))}/{len(mine)} tokens agree. "
            f"Logits differ by {np.std(mine - theirs):.1e}, and themselves vary by {np.std(theirs):.1f}."
        )
        text, singles = np.resize(tokens, LONG_CONTEXT).tolist(), [[each] for each in tokens[:TOKENS]]

        async def turn(contender: Contender) -> list[float]:
            prompt = await seconds(contender(), [text[:PROMPT]])
            return [prompt, await seconds(await filled(contender, STORY), singles)]

        times = np.array([[await turn(each) for each in contenders.values()] for _ in range(rounds)]).T
        rows = dict(zip((f"A prompt of {PROMPT}", "A token"), times, strict=True))
        if long_context:
            steps = [await filled(each, text) for each in contenders.values()]
            turns = [[await seconds(step, singles[:6]) for step in steps] for _ in range(TOKENS // 6)]
            rows[f"A token after {LONG_CONTEXT}"] = np.array(turns).T
    print(f"| ms | {' | '.join(contenders)} | speed-up on the faster |\n|{' --- |' * (len(contenders) + 2)}")
    for name, row in rows.items():
        cells = " | ".join(f"{1e3 * np.median(each):.2f}" for each in row)
        print(f"| {name} | {cells} | {min(ratio(each, row[0]) for each in row[1:]):.2f} |")
    rate, limit = weight_bytes(path) / np.median(rows["A token"][0]), bytes_per_second(threads)
    print(f"Weights are read at {rate / 1e9:.1f} GB/s, {rate / limit:.0%} of the limit of {limit / 1e9:.1f}.")


def peak_memory(path: Path) -> None:
    async def talk() -> None:
        async with nnsched.Runtime(strict=True) as runtime:
            start = time.perf_counter()
            contender = ours(await runtime.compile(path))
            await greedy(contender, 1)
            print(f"The first token comes after {time.perf_counter() - start:.1f} s.")
            await greedy(contender, PROMPT)

    asyncio.run(talk())
    stored = sum(each.stat().st_size for each in path.parent.glob(f"{path.name}*"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"The peak over {PROMPT} tokens is {peak / 1e6:.0f} MB, for {stored / 1e6:.0f} MB of files.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--long", action="store_true", help=f"also time tokens after {LONG_CONTEXT} others")
    parser.add_argument("--memory", action="store_true", help="also measure our peak, in a new process")
    arguments = parser.parse_args()
    if arguments.memory:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(peak_memory, (arguments.path,))
    for count in arguments.threads:
        asyncio.run(compare(arguments.path, count, arguments.rounds, arguments.long))
