"""Times runs at shapes not seen before, beside ONNX Runtime, interleaved, on one and on two threads.

python -m benchmarks.fresh_shapes FOLDER [JOB ...] [--shapes N] [--threads N ...]

FOLDER needs only the files of the jobs that are named:

minilm.onnx  onnx/model.onnx from Xenova/all-MiniLM-L6-v2 on Hugging Face
piper.onnx   en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx from rhasspy/piper-voices there
det.onnx     rapidocr/models/PP-OCRv6_det_small.onnx from the wheel that `pip download rapidocr` gives
rec.onnx     rapidocr/models/PP-OCRv6_rec_small.onnx from the same wheel
whisper/     optimum-cli export onnx -m openai/whisper-tiny \\
                 --task automatic-speech-recognition-with-past FOLDER/whisper
smol/        optimum-cli export onnx -m HuggingFaceTB/SmolLM2-135M-Instruct \\
                 --task text-generation-with-past FOLDER/smol

optimum-cli comes with optimum-onnx 0.1, which works with transformers 4.57.
"""

import argparse
import asyncio
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.random import Generator

import nnsched
from benchmarks.against_onnx import onnx_runtime, sentences
from benchmarks.timing import PAUSE_SECONDS, ratio
from nnsched.devices import CpuDevice
from nnsched.graph.types import Array

Feed = dict[str, Array]
HEADINGS = (
    "job",
    "threads",
    "first, ms",
    "more than the second",
    "ONNX Runtime's first",
    "speed-up",
    "largest difference",
)


def _short_first(rng: Generator, lengths: range) -> list[int]:
    """Each length once. Short ones tend to come early, as they are the commonest in use."""
    odds = 1 / np.square(lengths)
    return rng.choice(lengths, len(lengths), replace=False, p=odds / odds.sum()).tolist()


def _texts(rng: Generator) -> Iterator[Feed]:
    for length in _short_first(rng, range(6, 513)):
        yield dict(zip(("input_ids", "attention_mask", "token_type_ids"), sentences(1, length), strict=True))


def _phonemes(rng: Generator) -> Iterator[Feed]:
    """Piper puts a start and an end around a sentence, and a blank after each symbol."""
    for count in _short_first(rng, range(15, 200)):
        symbols = np.zeros((1, 2 * count + 3), np.int64)
        symbols[0, ::2] = 1, *rng.integers(14, 39, count), 2
        without_noise = np.array([0, 1, 0], np.float32)
        yield {"input": symbols, "input_lengths": np.array([symbols.size]), "scales": without_noise}


def _print(rng: Generator, batch: int, height: int, width: int) -> Array:
    """Dark marks on white, from -1 to 1."""
    marks = rng.random((batch, 1, height // 4, width)) < 0.2
    return np.where(marks, np.float32(-1), np.float32(1)).repeat(4, 2).repeat(3, 1)


def _pages(rng: Generator) -> Iterator[Feed]:
    for height, width in rng.permutation(list(itertools.product(range(736, 1217, 32), repeat=2))):
        yield {"x": _print(rng, 1, height, width)}


def _lines(rng: Generator) -> Iterator[Feed]:
    for width in _short_first(rng, range(320, 1200)):
        yield {"x": _print(rng, rng.integers(1, 7), 48, width)}


def _past(rng: Generator, name: str, layers: int, heads: int, length: int) -> Feed:
    """`name` has places for the layer and the part."""
    names = itertools.starmap(name.format, itertools.product(range(layers), ("key", "value")))
    return {each: rng.standard_normal((1, heads, length, 64), np.float32) / 2 for each in names}


def _first_rows(past: Feed, length: int) -> Feed:
    return {name: rows[:, :, :length].copy() for name, rows in past.items()}


def _transcript(rng: Generator) -> Iterator[Feed]:
    heard = _past(rng, "past_key_values.{}.encoder.{}", 4, 6, 1500)
    said = _past(rng, "past_key_values.{}.decoder.{}", 4, 6, 447)
    for length in range(4, 448):
        yield {"input_ids": rng.integers(50000, size=(1, 1)), **_first_rows(said, length), **heard}


def _merged_transcript(rng: Generator) -> Iterator[Feed]:
    states = rng.standard_normal((1, 1500, 384), np.float32)
    for feed in _transcript(rng):
        yield {**feed, "encoder_hidden_states": states, "use_cache_branch": np.array([True])}


def _reply(rng: Generator) -> Iterator[Feed]:
    past = _past(rng, "past_key_values.{}.{}", 30, 3, 1024)
    for length in range(32, 1024):
        yield {
            "input_ids": rng.integers(49000, size=(1, 1)),
            "attention_mask": np.ones((1, length + 1), np.int64),
            "position_ids": np.array([[length]]),
            **_first_rows(past, length),
        }


@dataclass(frozen=True)
class Job:
    file: str
    """Within the folder."""
    make: Callable[[Generator], Iterator[Feed]]

    def feeds(self, seed: int = 0) -> Iterator[Feed]:
        """Inputs by name, at least 180 times, and never twice with the same shapes."""
        return self.make(np.random.default_rng(seed))


JOBS = {
    "minilm": Job("minilm.onnx", _texts),
    "piper": Job("piper.onnx", _phonemes),
    "det": Job("det.onnx", _pages),
    "rec": Job("rec.onnx", _lines),
    "whisper": Job("whisper/decoder_with_past_model.onnx", _transcript),
    "whisper-merged": Job("whisper/decoder_model_merged.onnx", _merged_transcript),
    "smol": Job("smol/model.onnx", _reply),
}


def difference(ours: Array, theirs: Array) -> float:
    """Infinite if the shapes differ, and NaN if either holds one."""
    return float(np.abs(ours - theirs).max(initial=0)) if ours.shape == theirs.shape else math.inf


async def measure(path: Path, feeds: Iterator[Feed], threads: int) -> Array:
    """Seconds for our first run, our second and the peer's first, and the difference; each by shape.

    A turn begins with runs at the shape before, so that no timed run meets cold caches or sleeping threads.
    """
    rows, peer = [], onnx_runtime(path, threads)
    async with nnsched.Runtime([CpuDevice(threads)], strict=True) as runtime:
        net = await runtime.compile(path)
        ordered = ([feed[each.name] for each in net.inputs] for feed in feeds)
        for before, inputs in itertools.pairwise(ordered):
            time.sleep(PAUSE_SECONDS)
            for _ in range(2):
                await net.run(*before)
            clock = [time.perf_counter()]
            for _ in range(2):
                ours = await net.run(*inputs)
                clock.append(time.perf_counter())
            time.sleep(PAUSE_SECONDS)
            for _ in range(2):
                peer(*before)
            start = time.perf_counter()
            theirs = peer(*inputs)
            times = *np.diff(clock), time.perf_counter() - start
            rows.append((*times, np.max([difference(*pair) for pair in zip(ours, theirs, strict=True)])))
    return np.array(rows).T


async def main(folder: Path, names: Sequence[str], shapes: int, threads: Sequence[int]) -> None:
    print(f"| {' | '.join(HEADINGS)} |\n|{' --- |' * len(HEADINGS)}")
    for name, count in itertools.product(names, threads):
        feeds = itertools.islice(JOBS[name].feeds(), shapes + 1)
        *times, differences = await measure(folder / JOBS[name].file, feeds, count)
        medians = (f"{1e3 * np.median(each):.2f}" for each in (times[0], times[0] - times[1], times[2]))
        cells = name, str(count), *medians, f"{ratio(times[2], times[0]):.2f}", f"{differences.max():.1e}"
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(JOBS), metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--shapes", type=int, default=30)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(JOBS):
        parser.error(f"no job is named {min(unknown)}")
    asyncio.run(main(**vars(arguments)))
