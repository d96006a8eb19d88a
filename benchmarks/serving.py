"""Replay mixed traffic against the embedding server of the examples, on nnjit and on ONNX Runtime.

Requests have 1 to 16 texts of 3 to 120 words. Each client sends its next when it has its answer. All engines
get the same requests, in turns, through the same HTTP code. It needs Linux, and what the example needs.
"""

import argparse
import asyncio
import http.client
import json
import multiprocessing
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.report import Table, describe_machine

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

ENGINES = {
    "nnjit, batcher": ("batcher", 0),
    "nnjit, batcher, 1 thread a run": ("batcher", 1),
    "nnjit, 1 thread a run": ("nnjit", 1),
    "ONNX Runtime": ("onnxruntime", 0),
    "ONNX Runtime, 1 thread a run": ("onnxruntime", 1),
}
"""Each with the threads of one run, where 0 is all cores. Runs of one thread go on every core at once."""
ROUNDS = 3
_WORDS = [
    "the",
    "of",
    "and",
    "to",
    "in",
    "is",
    "was",
    "for",
    "on",
    "that",
    "with",
    "as",
    "by",
    "at",
    "from",
    "it",
    "an",
    "be",
    "this",
    "are",
    "not",
    "or",
    "have",
    "one",
]


def traffic(count):
    """Return requests' bodies. Most are one short query, and a few are several passages."""
    rng = np.random.default_rng(0)

    def text():
        return " ".join(rng.choice(_WORDS, int(np.clip(rng.lognormal(2.4, 0.8), 3, 120))))

    sizes = rng.choice([1, 2, 4, 8, 16], count, p=[0.7, 0.12, 0.1, 0.05, 0.03])
    return [json.dumps([text() for _ in range(size)]) for size in sizes]


def serve(engine, threads, model, listener):
    import uvicorn

    from examples import serve_embeddings as example

    variants = []
    if engine == "onnxruntime":
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or len(os.sched_getaffinity(0))
        session = onnxruntime.InferenceSession(model, options)
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)) if threads else 2)

        async def run(inputs):
            results = await asyncio.wrap_future(pool.submit(session.run, ["last_hidden_state"], inputs))
            return {"last_hidden_state": results[0]}

        app = example.make_app(partial(example.embed, run))
    else:
        net = example.nnjit.load(model, threads=threads or None)
        is_batched = engine == "batcher"
        encode = (
            partial(example.embed_apart, net.batcher())
            if is_batched
            else partial(example.embed, net.run_async)
        )
        app, variants = example.make_app(encode), net.variants
    app.get("/compiles")(lambda: len(net.variants) - len(variants) if variants else None)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=600)).run([listener])


class Server:
    def __init__(self, port, pid):
        self.port, self.pid = port, pid
        self.latencies, self.seconds, self.spent = [], 0.0, 0.0

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=300))

    def ask(self, path, body=None):
        with self.connect() as connection:
            return json.loads(exchange(connection, path, body))

    def replay(self, bodies, clients):
        waiting = iter(bodies)

        def client(_):
            with self.connect() as connection:
                for body in waiting:
                    sent = time.perf_counter()
                    exchange(connection, "/embed", body)
                    self.latencies.append(time.perf_counter() - sent)

        with ThreadPoolExecutor(clients) as pool:
            start, spent = time.perf_counter(), self.cpu_seconds()
            list(pool.map(client, range(clients)))
            self.seconds += time.perf_counter() - start
            self.spent += self.cpu_seconds() - spent

    def cpu_seconds(self):
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def peak_megabytes(self):
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def exchange(connection, path, body):
    connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
    reply = connection.getresponse()
    content = reply.read()
    if reply.status != 200:
        raise RuntimeError(f"{reply.status}: {content!r}")
    return content


@contextmanager
def started(engine, threads, model):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        process = multiprocessing.get_context("spawn").Process(
            target=serve, args=(engine, threads, model, listener)
        )
        process.start()
        server = Server(listener.getsockname()[1], process.pid)
    try:
        yield server
    finally:
        process.kill()
        process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an ONNX file of MiniLM")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=1200, help="for each engine")
    args = parser.parse_args()
    print("{processor}, {cores} cores\n".format(**describe_machine()))
    bodies = traffic(args.requests)
    with started("batcher", 0, args.model) as server:  # This fills the cache, as a deployment would.
        expected = np.array(server.ask("/embed", sample := max(bodies, key=len)))
    with ExitStack() as stack:
        servers = {name: stack.enter_context(started(*how, args.model)) for name, how in ENGINES.items()}
        errors = {name: np.abs(x.ask("/embed", sample) - expected).max() for name, x in servers.items()}
        for part in range(ROUNDS):
            for server in servers.values():
                server.replay(bodies[part::ROUNDS], args.clients)
        table = Table(
            "engine", "requests/s", "p50 ms", "p99 ms", "CPU ms", "peak MB", "compiles", "difference"
        )
        for name, x in servers.items():
            p50, p99 = np.percentile(x.latencies, [50, 99]) * 1e3
            rate, cpu = len(bodies) / x.seconds, x.spent / len(bodies) * 1e3
            table.row(
                name, rate, p50, p99, cpu, x.peak_megabytes(), x.ask("/compiles"), f"{errors[name]:.0e}"
            )


if __name__ == "__main__":
    main()
