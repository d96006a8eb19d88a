"""Serve the digit model over HTTP with Ray Serve, which joins concurrent requests into batches.

python examples/ray_serve.py [--address auto]
curl --data-binary @examples/digits/seven.png http://127.0.0.1:8000
"""

import argparse
import asyncio
import io
from pathlib import Path

import numpy as np
import ray
from PIL import Image
from ray import serve
from starlette.responses import JSONResponse

from nnjit.ray import Predictor


@serve.deployment(ray_actor_options={"num_cpus": 1}, max_ongoing_requests=64)
class Digits:
    def __init__(self, model):
        self.predictor = Predictor(model)

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0.005)
    async def classify(self, images):
        outputs = await asyncio.to_thread(self.predictor, {"image": np.stack(images)})
        return [
            {"digit": int(row.argmax()), "probability": float(row.max())} for row in outputs["probabilities"]
        ]

    async def __call__(self, request):
        try:  # Decoded before it joins a batch, so that a bad picture fails only its own request.
            picture = Image.open(io.BytesIO(await request.body())).convert("L").resize((28, 28))
        except OSError:
            return JSONResponse({"error": "the body is not a picture"}, 400)
        return await self.classify(np.asarray(picture, np.float32)[None] / 255)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", help="the cluster to join; without it, Ray starts on this machine")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--replicas", type=int, default=1)
    args = parser.parse_args()

    ray.init(args.address)
    serve.start(http_options={"host": "127.0.0.1", "port": args.port})
    model = Path(__file__).with_name("digits").joinpath("digits.onnx").read_bytes()
    serve.run(Digits.options(num_replicas=args.replicas).bind(model), blocking=True)
