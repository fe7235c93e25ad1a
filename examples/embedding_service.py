"""Serves sentence embeddings, with batching, deadlines, priorities, and cancellation when a client leaves.

python examples/embedding_service.py model.onnx tokenizer.json [PORT]
curl -d 'A cat sat on the mat.' 'localhost:8000/embed?priority=high&timeout=0.1'

The files are onnx/model.onnx and tokenizer.json from Xenova/all-MiniLM-L6-v2 on Hugging Face, or those of
another BERT-like encoder. It needs nnsched's `onnx` extra, starlette, uvicorn, and tokenizers 1.0 or later.
"""

import asyncio
import dataclasses
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import numpy as np
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from tokenizers import CompiledTokenizer, Padding, Tokenizer, Truncation

import nnsched


async def embedding(net: nnsched.Net, tokenizer: CompiledTokenizer, text: str, **options: Any) -> list[float]:
    # Only requests of one length share a batch.
    tokens = tokenizer.encode(text, padding=Padding(pad_to_multiple_of=16), truncation=Truncation(256))
    rows = {
        "input_ids": tokens.ids,
        "attention_mask": tokens.attention_mask,
        "token_type_ids": tokens.type_ids,
    }
    result = await net.run(
        {each.name: np.array([rows[each.name]], each.dtype) for each in net.inputs}, **options
    )
    total = np.array(tokens.attention_mask, np.float32) @ result[0][0]
    return (total / np.linalg.norm(total)).tolist()


async def embed(request: Request) -> Response:
    try:
        priority = nnsched.Priority[request.query_params.get("priority", "medium").upper()]
        timeout, text = float(request.query_params.get("timeout", 10)), (await request.body()).decode()
    except (KeyError, ValueError):
        return JSONResponse({"error": "send UTF-8, a priority of low, medium or high, and seconds"}, 400)
    state = request.state
    work = asyncio.create_task(
        embedding(state.net, state.tokenizer, text, priority=priority, timeout=timeout)
    )
    gone = asyncio.create_task(request.receive())  # After the body, only a disconnection can arrive.
    await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
    gone.cancel()
    if work.cancel():
        return Response(status_code=499)
    try:
        return JSONResponse({"embedding": work.result()})
    except nnsched.Error as error:
        status = {nnsched.DeadlineError: 504, nnsched.BadDataError: 400}.get(type(error), 503)
        return JSONResponse({"error": str(error)}, status)


async def statistics(request: Request) -> Response:
    state = request.state
    return JSONResponse(dataclasses.asdict(state.runtime.statistics().models[state.net.name]))


def application(model: nnsched.Model, tokenizer: CompiledTokenizer) -> Starlette:
    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[dict[str, object]]:
        async with nnsched.Runtime() as runtime:
            yield {
                "runtime": runtime,
                "net": await runtime.compile(model, max_batch=16),
                "tokenizer": tokenizer,
            }

    routes = [Route("/embed", embed, methods=["POST"]), Route("/statistics", statistics)]
    return Starlette(routes=routes, lifespan=lifespan)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    try:
        app = application(nnsched.load(sys.argv[1]), Tokenizer.from_file(sys.argv[2]).compile())
    except (nnsched.Error, OSError, ValueError) as error:
        sys.exit(str(error))
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[3]) if sys.argv[3:] else 8000, access_log=False)
