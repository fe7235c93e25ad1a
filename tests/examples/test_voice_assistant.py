"""How the voice assistant takes turns, with the real detector and stand-ins for its three large models."""

import asyncio
from pathlib import Path

import numpy as np
import pytest

import nnsched
from tests.data import data_path


class Models:
    """Its first reply never ends by itself, so it is heard only if speech starts early."""

    rate = 1000

    def __init__(self):
        self.questions, self.spoken = 0, []

    async def transcribe(self, samples):
        assert np.abs(samples).max() > 0.1
        self.questions += 1
        return str(self.questions)

    async def reply(self, text):
        yield f"{text}a"
        yield f"{text}b"
        if text == "1":
            await asyncio.Event().wait()

    async def say(self, text):
        self.spoken.append(text)
        return np.full(60 * self.rate, len(self.spoken), np.float32)


@pytest.fixture
def examples(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")


@pytest.mark.usefixtures("examples")
async def test_speech_starts_before_the_reply_is_complete_and_new_speech_cancels_it(monkeypatch):
    import voice_activity
    import voice_assistant

    monkeypatch.setattr(voice_assistant, "PATIENCE", 60)
    yes, models = voice_activity.samples_of(str(data_path("models", "inputs", "yes.wav"))), Models()
    async with nnsched.Runtime() as runtime:
        detector = await runtime.compile(data_path("models", "silero_vad.onnx"), shapes={"input": (1, 576)})
        speech = np.concatenate([yes[6000:], np.zeros(24000, np.float32), yes[6000:]])
        played = await voice_assistant.converse(speech, detector, models, models, models)
    assert models.spoken == ["1a", "1b", "2a", "2b"]
    assert np.count_nonzero(played == 1) < 60 * models.rate
    assert [np.count_nonzero(played == each) for each in (2, 3, 4)] == [0, 60 * models.rate, 60 * models.rate]
