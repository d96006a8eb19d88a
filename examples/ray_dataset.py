"""Classify a folder of digit pictures on Ray actors. Needs the `ray` extra.

python examples/ray_dataset.py examples/digits [--address auto]
"""

import argparse
from pathlib import Path

import ray

from nnjit.ray import Predictor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pictures")
parser.add_argument("--address", help="the cluster to join; without it, Ray starts on this machine")
parser.add_argument("--actors", type=int, default=1)
args = parser.parse_args()


def to_model_input(batch):
    return batch | {"image": batch["image"][:, None].astype("float32") / 255}


ray.init(args.address)
model = Path(__file__).with_name("digits").joinpath("digits.onnx").read_bytes()  # Bytes reach every node.
results = (
    ray.data.read_images(args.pictures, size=(28, 28), mode="L", include_paths=True)
    .map_batches(to_model_input, batch_size=64)
    .map_batches(
        Predictor,
        fn_constructor_args=[model],
        batch_size=64,
        num_cpus=1,
        compute=ray.data.ActorPoolStrategy(size=args.actors),
    )
)
for row in results.iter_rows():
    print(Path(row["path"]).name, row["probabilities"].argmax())
