"""Each step's time, and its share of the core's measured arithmetic or memory limit."""

import nnjit
from benchmarks.job import Job
from nnjit.measure.steps import profile_steps

DEFAULT_MODELS = ["first"]


def measure(job: Job) -> dict:
    from nnjit.cli.commands.profile import Order, show_profile  # Only this measurement needs rich and typer.

    rows = []
    for case in job.cases:
        for threads in job.threads or [1]:
            with nnjit.load(case.find(job.store), threads=threads, **job.options) as network:
                inputs = case.inputs(network.inputs, job.store.batch)
                result = profile_steps(network, inputs, threads, job.seconds / 2)
            print(case.name)
            show_profile(result, Order.loss if job.top else Order.run, job.top)
            print()
            rows.append({"model": case.name, **result})
    return {"rows": rows}
