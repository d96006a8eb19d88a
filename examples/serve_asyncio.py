"""Serve a model from asyncio. Each line in is a JSON object of inputs, and each line out one of outputs.

python examples/serve_asyncio.py model.onnx --port 8000
"""

import argparse
import asyncio
import contextlib
import json

import nnjit


async def serve(net, port):
    async def answer(reader, writer):
        with contextlib.closing(writer):
            async for line in reader:
                try:  # The run is on a worker thread, so the loop serves other clients meanwhile.
                    outputs = await net.run_async(json.loads(line))
                    reply = {name: array.tolist() for name, array in outputs.items()}
                except (ValueError, nnjit.Error) as error:
                    reply = {"error": str(error)}
                writer.write(json.dumps(reply).encode() + b"\n")
                await writer.drain()

    async with await asyncio.start_server(answer, "127.0.0.1", port, limit=2**24) as server:
        print("listening on port", server.sockets[0].getsockname()[1], flush=True)
        await server.serve_forever()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--port", type=int, default=8000)
args = parser.parse_args()

with nnjit.load(args.model, threads=1) as net, contextlib.suppress(KeyboardInterrupt):
    asyncio.run(serve(net, args.port))
