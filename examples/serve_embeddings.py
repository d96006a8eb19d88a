"""Serve sentence embeddings over HTTP, with a batcher.

Needs the `hub` extra, `tokenizers`, `fastapi` and `uvicorn`.

python examples/serve_embeddings.py --port 8000
curl localhost:8000/embed --json '["How do I bake bread?", "Knead the dough."]'
"""

import argparse
import asyncio

import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException
from fastapi.responses import JSONResponse
from tokenizers import Tokenizer

import nnjit

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


async def embed(run, sentences, multiple=1):
    """Return a unit vector for each list of tokens, from one run with their length padded to a multiple."""
    length = max(map(len, sentences))
    ids, mask = np.zeros((2, len(sentences), length + -length % multiple), np.int64)
    for row, tokens in enumerate(sentences):
        ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
    outputs = await run({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    vectors = (outputs["last_hidden_state"] * mask[..., None].astype(np.float32)).sum(axis=1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


async def embed_apart(batcher, sentences):
    """Queue each sentence by itself, so that it joins others of about its length, from any request."""
    return np.concatenate(await asyncio.gather(*(embed(batcher.run_async, [x], 4) for x in sentences)))


def make_app(encode):
    """Return the server. `encode` is a coroutine function from lists of tokens to their vectors."""
    app, tokenizer = FastAPI(), Tokenizer.from_pretrained(REPOSITORY)
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From version 1.0 on.

    @app.post("/embed")
    async def answer(texts: list[str]):
        if not 0 < len(texts) <= 256:
            raise HTTPException(422, "send 1 to 256 texts")
        sentences = [x.ids[: sum(x.attention_mask)] for x in map(tokenizer.encode, texts)]  # It pads to 128.
        try:
            return JSONResponse((await encode(sentences)).tolist())
        except nnjit.StateError as error:  # The queue is full.
            raise HTTPException(503, str(error)) from error

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    port = parser.parse_args().port
    with nnjit.load(f"hf://{REPOSITORY}/onnx/model.onnx") as net, net.batcher(max_batch=32) as batcher:
        uvicorn.run(make_app(lambda sentences: embed_apart(batcher, sentences)), host="127.0.0.1", port=port)
