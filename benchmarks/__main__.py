"""Measure nnjit against the installed peers. Without a measurement's name, it is `speed`."""

import argparse
import json
import sys
from importlib import import_module
from pathlib import Path

from benchmarks import chart, varied
from benchmarks.job import Job
from benchmarks.report import describe_machine
from benchmarks.store import Store, Unavailable
from benchmarks.suites import SUITES, select
from nnjit import Error

_MODULES = (
    "speed",
    "accuracy",
    "rounding",
    "steps",
    "startup",
    "overhead",
    "callers",
    "generation",
    "sizes",
    "embedded",
)
MEASUREMENTS = {name: import_module(f"benchmarks.{name}") for name in _MODULES} | {"families": varied}

FORMAT_VERSION = 1
"""Of the JSON. It rises when a key goes or changes its meaning, not when one is added."""

ENVIRONMENT = """environment:
  NNJIT_CORPUS         the folder of the model corpus
  NNJIT_MODELS         where exported and downloaded models are kept
  NNJIT_EXPORT_PYTHON  a Python with torch, timm and transformers, if this one lacks them
"""


def parse(arguments: list[str]) -> argparse.Namespace:
    def words(text: str) -> list[str]:
        return list(filter(None, text.split(",")))

    def counts(text: str) -> list[int]:
        return list(map(int, words(text)))

    listing = "".join(f"  {name:12} {m.__doc__.splitlines()[0]}\n" for name, m in MEASUREMENTS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"measurements:\n{listing}\n{ENVIRONMENT}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("measurement", choices=MEASUREMENTS)
    add("models", nargs="*", help=f"suites ({', '.join(SUITES)}), their models, timm:NAME, or paths")
    add("-t", "--threads", type=counts, metavar="N,N", help="for speed, the default is 1,2")
    add("-b", "--batch", type=int, default=1)
    add("-s", "--seconds", type=float, default=4.0, help="of timing for each row, in five rounds or more")
    add("--peers", type=words, metavar="NAME,NAME", help="of onnxruntime, litert and openvino; '' for none")
    add("--backends", type=words, metavar="NAME,NAME")
    add("--precision", choices=["float16", "bfloat16"])
    add("--random-weights", action="store_true", help="build the architectures, and download nothing")
    add("--top", type=int, metavar="N", help="show only the steps that lose the most time")
    add("--subsets", action="store_true", help="for sizes, try every subset of them as the dynamic ones")
    add("--json", type=Path, metavar="FILE", help="save every figure")
    add("--chart", type=Path, metavar="FILE", help="save the ratios of speed as SVG")
    named = arguments[:1] and arguments[0] in MEASUREMENTS
    args = parser.parse_intermixed_args(arguments if named else ["speed", *arguments])
    if args.chart and args.measurement != "speed":
        parser.error("only speed has a chart")
    if args.models and not MEASUREMENTS[args.measurement].DEFAULT_MODELS:
        parser.error(f"{args.measurement} has a model of its own")
    return args


def as_json(result: dict) -> str:
    """Strict JSON, in which NaN and the infinities are `null`."""
    finite = json.loads(json.dumps(result), parse_constant=lambda name: None)
    return json.dumps({"format_version": FORMAT_VERSION} | finite, indent=1) + "\n"


def main(arguments: list[str]) -> int:
    args = parse(arguments)
    measurement = MEASUREMENTS[args.measurement]
    options = {name: value for name in ("backends", "precision") if (value := getattr(args, name))}
    cases = getattr(measurement, "select", select)(args.models or measurement.DEFAULT_MODELS)
    job = Job(
        cases,
        Store(args.batch, args.random_weights),
        args.threads,
        args.seconds,
        args.peers,
        args.top,
        options,
        args.subsets,
    )
    machine = describe_machine()
    print("{processor}, {cores} cores, {system}, Python {python}\n".format(**machine))
    try:
        result = {"measurement": args.measurement, "machine": machine, **measurement.measure(job)}
    except (Error, Unavailable) as error:
        raise SystemExit(f"error: {error}") from None
    if args.json:
        args.json.write_text(as_json(result))
    if args.chart:
        args.chart.write_text(chart.draw(result), encoding="utf-8")
    return int(result.get("failed", False))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
