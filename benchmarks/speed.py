"""Each model's ratio to the fastest peer."""

from functools import partial

from benchmarks.job import Job
from benchmarks.report import Table, summarise, times
from benchmarks.store import Unavailable
from nnjit import Error
from nnjit.measure.contest import Outcome, hold_contest
from nnjit.measure.engines import ENGINES, Settings

DEFAULT_MODELS = ["float"]


def measure(job: Job) -> dict:
    table = Table("model", "threads", *(f"{name} ms" for name in ENGINES), "ratio", "error", "allowed")
    rows, notes = [], {}
    for case in job.cases:
        try:
            path = str(case.find(job.store))
            for threads in job.threads or [1, 2]:
                settings = Settings(threads, options=job.options)
                make_inputs = partial(case.inputs, batch=job.store.batch)
                outcome = hold_contest(path, make_inputs, job.peers_for(path), settings, job.seconds)
                row = {"model": case.name, "threads": threads, **outcome.summary()}
                rows.append(row)
                notes |= {f"{case.name} on {peer}": why for peer, why in outcome.failures.items()}
                table.row(case.name, threads, *(_time(row, name) for name in ENGINES), *_verdict(outcome))
        except Unavailable as reason:
            table.row(case.name, "skipped")
            notes[case.name] = str(reason)
        except Error as error:
            rows.append({"model": case.name, "threads": None, "ratio": None, "failure": str(error)})
            table.row(case.name, "FAILS")
            notes[case.name] = str(error)
    print()
    means = summarise(rows)
    for subject, note in notes.items():
        print(f"{subject}: {note[:200]}")
    failed = any("failure" in row or (row["error"] is not None and not row["agrees"]) for row in rows)
    return {"batch": job.store.batch, "rows": rows, "geometric_means": means, "failed": failed}


def _time(row: dict, engine: str) -> float | str | None:
    if engine in row["engines"]:
        return row["engines"][engine]["median_ms"]
    return "fails" if engine in row["failures"] else None


def _verdict(outcome: Outcome) -> list[str]:
    if outcome.error is None:
        return []
    return [times(outcome.ratio) or "WRONG", f"{outcome.error:.0e}", f"{outcome.tolerance:.0e}"]
