"""Errors against float64 beside ONNX Runtime's, with real weights, on inputs with and without outliers."""

from benchmarks.job import Job
from benchmarks.report import Table, times
from benchmarks.store import Unavailable
from nnjit.measure.agreement import largest_error
from nnjit.measure.engines import ENGINES, Settings

DEFAULT_MODELS = ["large"]

_MOST_OVER_PEER = 4


def measure(job: Job) -> dict:
    table, rows = Table("model", "inputs", "nnjit", "onnxruntime", "ratio"), []
    for case in job.cases:
        if not case.is_recorded:
            raise Unavailable(f"{case.name} has no answers in float64")
        path = str(case.find(job.store))
        engines = {
            name: ENGINES[name](path, Settings(options=job.options)) for name in ("nnjit", "onnxruntime")
        }
        for kind in ("real", "outliers"):
            inputs, answers = case.recorded(f"{kind}_inputs"), case.recorded(f"{kind}_answers")
            errors = {
                name: largest_error(engine.prepare(inputs), answers) for name, engine in engines.items()
            }
            rows.append(
                {
                    "model": case.name,
                    "inputs": kind,
                    **errors,
                    "ratio": errors["nnjit"] / errors["onnxruntime"],
                }
            )
            table.row(
                case.name, kind, *(f"{error:.1e}" for error in errors.values()), times(rows[-1]["ratio"])
            )
    return {"rows": rows, "failed": not all(row["ratio"] <= _MOST_OVER_PEER for row in rows)}
