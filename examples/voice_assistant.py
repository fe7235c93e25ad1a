"""Hears questions in a sound file and answers aloud, with four models that share one runtime.

python examples/voice_assistant.py QUESTIONS.wav ANSWERS.wav

The questions are played in real time, and the answers are recorded on the same clock. Silero VAD has a
deadline for each frame. Whisper writes down what was said, and SmolLM2 replies at low priority. Piper speaks
each sentence while the next is being written. New speech cancels all of that.

It needs nnsched's `voice` extra. The first run fetches or exports its models, about 500 MB in all.
"""

import asyncio
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path

import numpy as np
from voice_models import Chat, Recognizer, Voice, silero

import nnsched

RATE, STEP, CONTEXT = 16000, 512, 64
PATIENCE = STEP / RATE
"""A frame must be judged before the next one arrives."""
PAUSE_FRAMES, LEAD_FRAMES, LONGEST_FRAMES = 16, 6, 900
"""Half a second of quiet ends a question, and so does the limit of what Whisper can take."""


class Recording:
    """What a loudspeaker would have played, from the moment at which this was made."""

    def __init__(self, rate: int) -> None:
        self.rate, self.start = rate, time.monotonic()
        self._parts: list[tuple[int, np.ndarray]] = []

    def now(self) -> int:
        return int((time.monotonic() - self.start) * self.rate)

    def end(self) -> int:
        return max((at + len(part) for at, part in self._parts), default=0)

    def play(self, samples: np.ndarray) -> None:
        self._parts.append((max(self.now(), self.end()), samples))

    def hush(self) -> None:
        now = self.now()
        self._parts = [(at, part[: now - at]) for at, part in self._parts if at < now]

    def note(self, text: str) -> None:
        print(f"{self.now() / self.rate:6.2f} s  {text}", flush=True)

    def samples(self) -> np.ndarray:
        samples = np.zeros(self.end(), np.float32)
        for at, part in self._parts:
            samples[at : at + len(part)] = part
        return samples


async def listen(
    detector: nnsched.Net, samples: np.ndarray, output: Recording
) -> AsyncIterator[np.ndarray | None]:
    """Gives None when somebody begins to speak, and their speech when they have finished."""
    samples, first, last = np.pad(samples, (CONTEXT, (PAUSE_FRAMES + 2) * STEP)), None, 0
    async with detector.burst({"stateN": "state"}, outputs=["output"]) as stream:
        for frame in range((len(samples) - CONTEXT) // STEP):
            await asyncio.sleep((due := output.start + (frame + 1) * STEP / RATE) - time.monotonic())
            feed = {"input": samples[None, frame * STEP :][:, : CONTEXT + STEP], "sr": RATE}
            try:
                (chance,) = await stream.run(feed, priority=nnsched.Priority.HIGH, deadline=due + PATIENCE)
            except nnsched.DeadlineError:
                output.note("(a frame was late)")
            else:
                if chance.item() > 0.5:
                    last = frame
                    if first is None:
                        first = max(frame - LEAD_FRAMES, 0)
                        yield None
            if first is not None and (frame - last >= PAUSE_FRAMES or frame - first >= LONGEST_FRAMES):
                yield samples[first * STEP : frame * STEP]
                first = None


async def answer(
    heard: list[np.ndarray], recognizer: Recognizer, chat: Chat, voice: Voice, output: Recording
) -> None:
    """`heard` keeps the speech until it is written down, since the speaker may only have paused."""
    question = await recognizer.transcribe(np.concatenate(heard)[-LONGEST_FRAMES * STEP :])
    heard.clear()
    output.note(f"heard {question!r}")
    turn = asyncio.Lock()

    async def speak(sentence: str) -> None:
        async with turn:
            output.play(await voice.say(sentence))
            output.note(f"says {sentence!r}")

    async with asyncio.TaskGroup() as sentences:
        async for sentence in chat.reply(question):
            sentences.create_task(speak(sentence))
        output.note("(the reply is complete)")


async def converse(
    samples: np.ndarray, detector: nnsched.Net, recognizer: Recognizer, chat: Chat, voice: Voice
) -> np.ndarray:
    output, heard, reply = Recording(voice.rate), [], None
    async with asyncio.TaskGroup() as replies:
        async for speech in listen(detector, samples, output):
            if speech is None and reply:
                if reply.cancel() or output.end() > output.now():
                    output.note("(interrupted)")
                output.hush()
            elif speech is not None:
                if reply:
                    await asyncio.wait([reply])  # A conversation takes one run at a time.
                heard.append(speech)
                reply = replies.create_task(answer(heard, recognizer, chat, voice, output))
    return output.samples()


async def open_models(runtime: nnsched.Runtime) -> tuple[nnsched.Net, Recognizer, Chat, Voice]:
    print("Compiling the models.", file=sys.stderr)
    detector = await runtime.compile(silero(), shapes={"input": (1, CONTEXT + STEP)})
    return detector, await Recognizer.open(runtime), await Chat.open(runtime), await Voice.open(runtime)


async def main(source: str, target: str) -> None:
    import soundfile
    import soxr

    with Path(source).open("rb") as file:
        channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    async with nnsched.Runtime() as runtime:
        *_, voice = models = await open_models(runtime)
        samples = await converse(soxr.resample(channels.mean(1), rate, RATE), *models)
    soundfile.write(target, samples, voice.rate)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        asyncio.run(main(*sys.argv[1:]))
    except ModuleNotFoundError as error:
        sys.exit(f'{error}. In a clone, run: pip install ".[voice]"')
    except (nnsched.Error, OSError, RuntimeError) as error:
        sys.exit(str(error))
