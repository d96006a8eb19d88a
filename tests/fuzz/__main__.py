"""The long run. It prints the first trial of each kind of fault, and keeps that trial's model."""

import argparse
import re
import tempfile
from collections import Counter
from pathlib import Path

from tests.fuzz.campaign import campaign
from tests.fuzz.mutations import mutant
from tests.fuzz.originals import originals


def kind_of(result):
    """The outcome, and the innermost line of nnjit in which the fault began."""
    first_cause = result.detail.partition("\n\nThe above exception")[0]
    places = re.findall(r'nnjit/(\S+)", line (\d+)', first_cause) or [("", "")]
    return result.outcome, *places[-1 if result.outcome == "failed" else 0]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first trial's number")
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument(
        "--keep", type=Path, default=Path(tempfile.gettempdir(), "nnjit-fuzz"), help="a folder"
    )
    parser.add_argument("--backends", nargs="+", help="'reference' alone is much faster for the importers")
    arguments = parser.parse_args()
    models, outcomes, kinds = originals(with_onnx_suite=True), Counter(), Counter()
    for result in campaign(
        models, range(arguments.first, arguments.first + arguments.count), arguments.backends
    ):
        outcomes[result.outcome] += 1
        if result.is_fault:
            kinds[kind := kind_of(result)] += 1
            if kinds[kind] == 1:
                subject = mutant(models, result.number)
                arguments.keep.mkdir(parents=True, exist_ok=True)
                (path := arguments.keep / f"{result.number}.{subject.format}").write_bytes(subject.data)
                print(f"=== trial {result.number} {result.outcome}: {path}, from {subject.original.label}")
                print(result.detail, flush=True)
        if outcomes.total() % 1000 == 0 or outcomes.total() == arguments.count:
            print(f"{outcomes.total()} trials: {dict(outcomes)}", flush=True)
    return bool(kinds)


if __name__ == "__main__":
    raise SystemExit(main())
