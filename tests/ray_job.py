"""Sends a dataset through two actors, kills one midway, and saves the rows: `ray_job.py MODEL FOLDER`."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import ray

import nnjit.ray

model, folder = sys.argv[1], Path(sys.argv[2])


class Mortal(nnjit.ray.Predictor):
    """The first actor to meet row 40 dies with that batch in hand."""

    def __call__(self, batch):
        result = super().__call__(batch)
        if 40 in batch["id"] and not (folder / "killed").exists():
            (folder / "killed").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return result | {"pid": np.full(len(batch["id"]), os.getpid())}


@ray.remote(num_cpus=3)
class Wide:
    def threads(self):
        return nnjit.ray._threads_of_actor()


ray.init(include_dashboard=False)
threads = ray.get(Wide.remote().threads.remote())
images = np.load(folder / "images.npy")
rows = (
    ray.data.from_items([{"id": i, "photo": image} for i, image in enumerate(images)], override_num_blocks=12)
    .map_batches(
        Mortal,
        fn_constructor_args=[model],
        fn_constructor_kwargs={"columns": {"image": "photo"}},
        batch_size=8,
        num_cpus=1,
        compute=ray.data.ActorPoolStrategy(size=2, max_tasks_in_flight_per_actor=1),
    )
    .take_all()
)
np.savez(folder / "rows.npz", threads=threads, **{name: [row[name] for row in rows] for name in rows[0]})
