"""The cost of one call, on a model of one small operator."""

import tempfile
from pathlib import Path

from benchmarks.job import Job
from benchmarks.report import Table, times
from nnjit.measure.contest import hold_contest
from nnjit.measure.engines import Settings
from nnjit.measure.samples import complete_inputs

DEFAULT_MODELS = []
_SHAPES = {"fixed shape": "1, 16", "open shape": "batch, 16"}


def measure(job: Job) -> dict:
    import onnx.parser

    table = Table("Relu of 16 floats", "threads", "nnjit µs", "onnxruntime µs", "nnjit over peer")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "relu.onnx"))
        for label, shape in _SHAPES.items():
            graph = f"relu (float[{shape}] x) => (float[{shape}] y) {{ y = Relu(x) }}"
            onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}'), path)
            for threads in job.threads or [1, 2]:
                settings, peer = Settings(threads, options=job.options), job.own_peer(path)
                outcome = hold_contest(path, complete_inputs, [peer], settings, job.seconds / 2)
                ours, theirs = (outcome.timings[name].median * 1e6 for name in ("nnjit", peer))
                table.row(label, threads, ours, theirs, times(ours / theirs) if outcome.agrees else "WRONG")
                rows.append({"model": label, "threads": threads, **outcome.summary()})
    return {"rows": rows, "failed": not all(row["agrees"] for row in rows)}
