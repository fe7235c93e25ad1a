"""The embedding service, on a real server."""

import asyncio
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests import hub_models
from tests.data import needs

LONG = "A rather long sentence, to keep the model busy. " * 30


async def send(port, target, text=None):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    method, body = ("GET", b"") if text is None else ("POST", text.encode())
    head = f"{method} {target} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write(head.encode() + body)
    return reader, writer


async def ask(port, target, text=None):
    reader, writer = await send(port, target, text)
    head, body = (await reader.read()).split(b"\r\n\r\n")
    writer.close()
    return int(head.split()[1]), json.loads(body)


async def until(port, holds):
    async with asyncio.timeout(60):
        while not holds(counts := (await ask(port, "/statistics"))[1]):
            await asyncio.sleep(0.01)
    return counts


@pytest.fixture
def port():
    needs("huggingface_hub", "starlette", "tokenizers", "uvicorn")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        number = probe.getsockname()[1]
    script = Path(__file__).parents[2] / "examples" / "embedding_service.py"
    command = [sys.executable, script, hub_models.minilm(), hub_models.minilm("tokenizer.json"), str(number)]
    with subprocess.Popen(command) as server:
        try:
            while server.poll() is None:
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", number)) == 0:
                        break
                time.sleep(0.1)
            yield number
        finally:
            server.terminate()


async def test_the_service(port):
    texts = ["A cat sat on the mat.", "The kitten is lying on a rug.", "Interest rates rose again."] * 12
    replies = await asyncio.gather(*(ask(port, "/embed?timeout=100", text) for text in texts))
    cat, kitten, rates, *others = (np.array(body["embedding"]) for _, body in replies)
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates
    np.testing.assert_allclose(others[-3:], [cat, kitten, rates], atol=1e-5)
    assert (await ask(port, "/statistics"))[1]["merged_runs"] > 0

    assert (await ask(port, "/embed?timeout=0.0001", LONG))[0] == 504
    assert (await ask(port, "/embed?priority=urgent", "Hello"))[0] == 400

    # An urgent request passes a backlog, whose clients then leave.
    clients = [await send(port, "/embed?priority=low&timeout=100", LONG) for _ in range(100)]
    await until(port, lambda counts: counts["in_flight"] > 50)
    assert (await ask(port, "/embed?priority=high&timeout=100", texts[0]))[0] == 200
    for _, writer in clients:
        writer.close()
    assert (await until(port, lambda counts: not counts["in_flight"]))["cancelled"] > 0
