"""The three models that voice_assistant.py converses with, and where they come from."""

import asyncio
import importlib.metadata
import json
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import nnsched

WHISPER, LANGUAGE_MODEL = "Xenova/whisper-tiny", "HuggingFaceTB/SmolLM2-135M-Instruct"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def download(repository: str, name: str) -> Path:
    """Shows its progress, and keeps the file in Hugging Face's cache."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def silero() -> Path:
    return Path(
        str(importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx"))
    )


def whisper_files() -> Iterator[bytes]:
    """The encoder and the decoder, less their outputs of attention weights, which are dear to write."""
    import onnx

    for name in ("encoder_model", "decoder_model_merged"):
        model = onnx.load(download(WHISPER, f"onnx/{name}.onnx"))
        branches = [node for node in model.graph.node if node.op_type == "If"]
        lists = [model.graph.output]
        lists += [
            each for node in branches for each in (node.output, *(arm.g.output for arm in node.attribute))
        ]
        for at, output in reversed(list(enumerate(model.graph.output))):
            for each in lists if "attentions" in output.name else ():
                del each[at]
        yield model.SerializeToString()


def exported(repository: str) -> Path:
    """The model with 4-bit weights, which ONNX Runtime GenAI's builder makes the first time."""
    from huggingface_hub import cached_assets_path

    parent = cached_assets_path("nnsched", repository)
    if not (parent / "int4").exists():
        print(f"Exporting {repository}, which takes a minute.", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            options = f"-m {repository} -o int4 -p int4 -e cpu --extra_options hf_token=false".split()
            subprocess.run(
                [sys.executable, "-m", "onnxruntime_genai.models.builder", *options], cwd=scratch, check=True
            )
            Path(scratch, "int4").rename(parent / "int4")
    return parent / "int4" / "model.onnx"


def cache_of(net: nnsched.Net) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    """What a decoder carries from token to token, and what that holds before the first."""
    pasts = [each for each in net.inputs if each.name.startswith("past_key_values")]
    carry = {each.name.replace("past_key_values", "present"): each.name for each in pasts}
    return carry, {each.name: np.empty((1, each.shape[1], 0, each.shape[3]), each.dtype) for each in pasts}


class Recognizer:
    """Whisper, with Optimum's merged decoder."""

    def __init__(self, encoder: nnsched.Net, decoder: nnsched.Net, processor: Any) -> None:
        self.encoder, self.decoder, self.processor = encoder, decoder, processor
        opening = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
        self.opening, self.end = (
            processor.tokenizer.convert_tokens_to_ids(opening),
            processor.tokenizer.eos_token_id,
        )

    @classmethod
    async def open(cls, runtime: nnsched.Runtime) -> "Recognizer":
        from transformers import WhisperProcessor

        files = list(whisper_files())
        encoder = await runtime.compile(files[0], shapes=[(1, 80, 3000)])
        return cls(
            encoder, await runtime.compile(files[1]), WhisperProcessor.from_pretrained("openai/whisper-tiny")
        )

    async def transcribe(self, samples: np.ndarray) -> str:
        """Takes up to 30 seconds of English at 16 kHz."""
        features = await asyncio.to_thread(self.processor, samples, sampling_rate=16000, return_tensors="np")
        tokens = await self.tokens(features.input_features)
        return self.processor.decode(tokens, clean_up_tokenization_spaces=False).strip()

    async def tokens(self, features: np.ndarray) -> list[int]:
        (heard,), (carry, empty), said = await self.encoder.run(features), cache_of(self.decoder), []
        async with self.decoder.burst(carry, outputs=["logits"]) as stream:
            while len(said) < 200:
                feed = {"input_ids": np.array([said[-1:] or self.opening]), "use_cache_branch": bool(said)}
                (logits,) = await stream.run(
                    feed | {"encoder_hidden_states": heard} | ({} if said else empty)
                )
                # All the tokens after the end are languages, tasks and times.
                if (token := int(logits[0, -1, : self.end + 1].argmax())) == self.end:
                    break
                said.append(token)
        return said


class Chat:
    """One conversation. A reply may be cancelled at any point, since a cancelled run changes nothing."""

    def __init__(self, net: nnsched.Net, tokenizer: Any) -> None:
        self.tokenizer, (carry, self.empty) = tokenizer, cache_of(net)
        self.stream, self.seen = net.burst(carry, outputs=["logits"]), 0
        self.unseen: list[int] = tokenizer.encode("<|im_start|>system\nYou answer briefly, in plain speech.")

    @classmethod
    async def open(cls, runtime: nnsched.Runtime) -> "Chat":
        from transformers import AutoTokenizer

        return cls(
            await runtime.compile(exported(LANGUAGE_MODEL)), AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
        )

    async def reply(self, text: str, limit: int = 80) -> AsyncIterator[str]:
        """Gives a sentence at a time."""
        encode, decode, sentence = self.tokenizer.encode, self.tokenizer.decode, []
        self.unseen += encode("<|im_end|>\n<|im_start|>user\n") + encode(text, split_special_tokens=True)
        self.unseen += encode("<|im_end|>\n<|im_start|>assistant\n")
        for _ in range(limit):
            if (token := await self._next_token()) == self.tokenizer.eos_token_id:
                break
            self.unseen.append(token)
            if decode(sentence).endswith(tuple(".!?:")) and decode([token])[:1].isspace():
                yield decode(sentence).strip()
                sentence = []
            sentence.append(token)
        if rest := decode(sentence).strip():
            yield rest

    async def _next_token(self) -> int:
        length = self.seen + len(self.unseen)
        feed = {"input_ids": np.array([self.unseen]), "attention_mask": np.ones((1, length), np.int64)}
        (logits,) = await self.stream.run(
            feed | ({} if self.seen else self.empty), priority=nnsched.Priority.LOW
        )
        self.seen, self.unseen = length, []
        return int(logits[0, -1].argmax())


class Voice:
    """Piper."""

    def __init__(self, net: nnsched.Net, config: dict[str, Any]) -> None:
        from piper.phonemize_espeak import EspeakPhonemizer

        self.net, self.config, self.phonemizer = net, config, EspeakPhonemizer()
        self.rate: int = config["audio"]["sample_rate"]

    @classmethod
    async def open(cls, runtime: nnsched.Runtime) -> "Voice":
        config = json.loads(download(VOICE[0], f"{VOICE[1]}.json").read_bytes())
        return cls(await runtime.compile(download(*VOICE)), config)

    def _symbols(self, text: str) -> Sequence[int]:
        from piper.phoneme_ids import phonemes_to_ids

        sentences = self.phonemizer.phonemize(self.config["espeak"]["voice"], text)
        return phonemes_to_ids(
            [each for sentence in sentences for each in sentence], self.config["phoneme_id_map"]
        )

    async def say(self, text: str) -> np.ndarray:
        symbols = np.array([self._symbols(text)])
        scales = np.float32(
            [self.config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
        )
        (samples,) = await self.net.run({"input": symbols, "input_lengths": symbols.size, "scales": scales})
        return samples.ravel()
