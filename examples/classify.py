"""Name what a photo shows, with a float TFLite MobileNet.

python examples/classify.py mobilenet.tflite labels.txt photo.jpg
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import nnjit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("labels", type=Path)
parser.add_argument("photo")
args = parser.parse_args()

net = nnjit.load(args.model)
_, height, width, _ = net.inputs[0].shape
photo = ImageOps.fit(ImageOps.exif_transpose(Image.open(args.photo)).convert("RGB"), (width, height))
(scores,) = net.run(np.asarray(photo)[None] / 127.5 - 1).values()

labels = args.labels.read_text(encoding="utf-8-sig").splitlines()
for index in np.argsort(-scores[0])[:3]:
    print(f"{scores[0, index]:6.1%}  {labels[index]}")
