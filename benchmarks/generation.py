"""Language models beside ONNX Runtime GenAI and llama.cpp: tokens, prompts, the first start and memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.job import Job
from benchmarks.language_engines import LONGEST, PROMPT
from benchmarks.report import Table, times
from benchmarks.store import Unavailable, export_python
from nnjit.generation.folder import Folder
from nnjit.generation.text import Text

DEFAULT_MODELS = ["135M-int4", "135M-int8", "360M-int4", "360M-int8"]

_GGUF_KINDS = {"int4": "Q4_0", "int8": "Q8_0"}
_TIMES = ("token_64", "token_1024", "prompt")
_WORSE_PERPLEXITY = 1.01
_SECONDS_PER_ROUND = 4


def select(names: list[str]) -> list[str]:
    if unknown := [name for name in names if name not in DEFAULT_MODELS]:
        raise SystemExit(f"{unknown[0]!r} is none of: {', '.join(DEFAULT_MODELS)}")
    return names


def measure(job: Job) -> dict:
    headings = (
        "threads",
        "at 64, ms",
        "at 1,024, ms",
        "prompt, a second",
        "peak MB",
        "first start, s",
        "perplexity",
    )
    table, rows = Table("model", *headings), []
    for model in job.cases:
        paths = _paths(job, model)
        # The Python language reference is a public text that every machine has.
        tokens = Text(Folder(paths["nnjit"])).encode(" ".join(topics["execmodel"].split() * 2))[:LONGEST]
        once = {
            name: _start(name, path, tokens) | _ask(name, path, 2, "perplexity", tokens)
            for name, path in paths.items()
        }
        for threads in job.threads or [1, 2]:
            figures = _best_speeds(paths, threads, tokens, max(1, round(job.seconds / _SECONDS_PER_ROUND)))
            for name, x in figures.items():
                x |= once[name]
                speeds = x["token_64"] * 1e3, x["token_1024"] * 1e3, PROMPT / x["prompt"]
                table.row(
                    f"{model}, {name}", threads, *speeds, x["memory"] / 1e6, x["start"], x["perplexity"]
                )
            ours, *peers = figures.values()
            agrees = ours["perplexity"] <= _WORSE_PERPLEXITY * figures["genai"]["perplexity"]
            ratios = {key: min(peer[key] for peer in peers) / ours[key] for key in _TIMES} if agrees else None
            table.row(f"{model}, ratio", threads, *(map(times, ratios.values()) if ratios else ["WRONG"]))
            rows.append({"model": model, "threads": threads, "engines": figures, "ratios": ratios})
    return {"rows": rows, "failed": not all(row["ratios"] for row in rows)}


def _paths(job: Job, model: str) -> dict[str, Path]:
    size, precision = model.split("-")
    repository = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    paths = dict.fromkeys(["nnjit", "genai"], job.store.language_model(repository, precision))
    try:
        return paths | {"llama.cpp": job.store.gguf(repository, _GGUF_KINDS[precision])}
    except Unavailable as reason:
        print(f"llama.cpp is left out: {reason}", file=sys.stderr)
        return paths


def _best_speeds(paths: dict[str, Path], threads: int, tokens: list[int], rounds: int) -> dict[str, dict]:
    """Return each engine's best figures over rounds that reverse their order."""
    found: dict[str, list[dict]] = {name: [] for name in paths}
    for number in range(rounds):
        for name in [*paths][:: -1 if number % 2 else 1]:
            found[name].append(_ask(name, paths[name], threads, "speed", tokens))
    return {name: {key: min(x[key] for x in runs) for key in runs[0]} for name, runs in found.items()}


def _start(name: str, path: Path, tokens: list[int]) -> dict[str, float]:
    """Return a new process's seconds to its second token, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        began = time.time()
        return {
            "start": _ask(name, path, 2, "start", tokens, NNJIT_CACHE_DIR=cache)["second_token_at"] - began
        }


def _ask(name: str, path: Path, threads: int, task: str, tokens: list[int], **variables: str) -> dict:
    python, script = (
        sys.executable if name == "nnjit" else export_python(),
        Path(__file__).with_name("language_engines.py"),
    )
    command = [python, "-P", script, name, path, str(threads), task]
    result = subprocess.run(
        command, input=json.dumps(tokens), capture_output=True, text=True, env=os.environ | variables
    )
    if result.returncode:
        raise Unavailable(f"{name} cannot run {path}: {result.stderr[-300:]}")
    return json.loads(result.stdout.splitlines()[-1])
