"""The requests a second that callers get for short MiniLM sentences, with the batcher and without.

Each caller waits for its answer before it asks again. The gain is the best way with the batcher over the best
way without.
"""

import argparse
import asyncio
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np

import nnjit
from benchmarks.report import Table, describe_machine, times

ROUNDS = 5


def from_threads(call, requests, seconds):
    """Return the requests a second, with a thread for each request."""

    def ask(inputs):
        count = 0
        while time.perf_counter() < start + seconds:
            call(inputs)
            count += 1
        return count

    with ThreadPoolExecutor(len(requests)) as pool:
        start = time.perf_counter()
        return sum(pool.map(ask, requests)) / (time.perf_counter() - start)


def from_tasks(call, requests, seconds):
    """Return the requests a second, with a task of one event loop for each request."""

    async def ask(inputs):
        count = 0
        while time.perf_counter() < start + seconds:
            await call(inputs)
            count += 1
        return count

    async def ask_all():
        return sum(await asyncio.gather(*map(ask, requests)))

    start = time.perf_counter()
    return asyncio.run(ask_all()) / (time.perf_counter() - start)


def ways_to_call(net, batcher):
    """Return each way by whether it is batched, and by its callers."""
    return {
        (False, "one thread"): lambda requests, seconds: from_threads(net.run, requests[:1], seconds),
        (False, "threads"): partial(from_threads, net.run),
        (False, "tasks"): partial(from_tasks, net.run_async),
        (True, "threads"): partial(from_threads, lambda inputs: batcher.submit(inputs).result()),
        (True, "tasks"): partial(from_tasks, batcher.run_async),
    }


def sentence(rng, length):
    ids = rng.integers(1000, 20000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an ONNX file of MiniLM")
    parser.add_argument("--backends", type=lambda text: text.split(","))
    parser.add_argument("--precision")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 0], help="of one run; 0 is all cores")
    parser.add_argument("--tokens", type=int, nargs="+", default=[8, 16])
    parser.add_argument("--callers", type=int, default=32)
    parser.add_argument("--max-batch", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=2.5, help="for each way and length")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    print("{processor}, {cores} cores\n".format(**describe_machine()))
    with ExitStack() as stack:
        ways, pairs = {}, []
        for threads in args.threads:
            net = stack.enter_context(nnjit.load(args.model, args.backends, threads or None, args.precision))
            pairs.append((net, stack.enter_context(net.batcher(max_batch=args.max_batch))))
            ways |= {(*key, net.threads): way for key, way in ways_to_call(*pairs[-1]).items()}
        for tokens in args.tokens:
            requests = [sentence(rng, tokens) for _ in range(args.callers)]
            error = max(largest_error(net, batcher, requests) for net, batcher in pairs)
            rounds = [[way(requests, args.seconds / ROUNDS) for way in ways.values()] for _ in range(ROUNDS)]
            rates = dict(zip(ways, map(statistics.median, zip(*rounds, strict=True)), strict=True))
            table = Table(f"{tokens} tokens", "threads of a run", "requests/s")
            for (is_batched, callers, threads), rate in rates.items():
                table.row(f"{'batched' if is_batched else 'unbatched'}, from {callers}", threads, rate)
            without, best = (max(rate for key, rate in rates.items() if key[0] is x) for x in (False, True))
            print(f"gain {times(best / without)}, largest difference from single runs {error:.1e}\n")


def largest_error(net, batcher, requests):
    joined = [future.result() for future in [*map(batcher.submit, requests)]]
    alone = map(net.run, requests)
    return max(np.abs(a[name] - b[name]).max() for a, b in zip(joined, alone, strict=True) for name in a)


if __name__ == "__main__":
    main()
