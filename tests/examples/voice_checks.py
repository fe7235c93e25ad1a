"""The voice assistant on its real models. `make voice` runs this, since it needs packages that CI lacks."""

import asyncio
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

import nnsched

EXAMPLES = Path(__file__).parents[2] / "examples"
sys.path.insert(0, str(EXAMPLES))

from voice_models import Chat, Voice  # noqa: E402


async def test_it_answers_a_question_that_interrupts_its_first_answer(tmp_path):
    async with nnsched.Runtime() as runtime:
        voice = await Voice.open(runtime)
        voice.config["inference"] |= {"noise_scale": 0, "noise_w": 0}
        first, second = [
            await voice.say(each) for each in ("Tell me a story.", "What is the capital of France?")
        ]
    stereo = np.concatenate([first, np.zeros(3 * voice.rate), second])[:, None].repeat(2, 1)
    soundfile.write(source := tmp_path / "in.wav", stereo, voice.rate)
    command = [sys.executable, EXAMPLES / "voice_assistant.py", source, tmp_path / "out.wav"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert re.search(r"heard 'Tell me.*interrupted.*heard .*France.*says .*Paris", printed, re.DOTALL)
    answers, rate = soundfile.read(tmp_path / "out.wav")
    assert np.abs(answers[len(stereo) :]).max() > 0.05
    assert not answers[len(stereo) - rate // 2 : len(stereo)].any()


@pytest.mark.parametrize("delay", [0, 0.003, 0.02, 0.1])
async def test_a_reply_goes_on_the_same_after_any_number_of_cancellations(delay):
    async with nnsched.Runtime() as runtime:
        steady = await Chat.open(runtime)
        troubled = Chat(steady.stream._net, steady.tokenizer)
        for _ in range(20):
            task = asyncio.create_task(troubled._next_token())
            await asyncio.sleep(delay * np.random.default_rng(troubled.seen).random())
            task.cancel()
            await asyncio.wait([task])
            token = await troubled._next_token() if task.cancelled() else task.result()
            assert token == await steady._next_token()
            steady.unseen, troubled.unseen = [token], [token]
