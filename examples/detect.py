"""Draw a box around each object in a photo, with a uint8 TFLite SSD.

python examples/detect.py ssd.tflite labels.txt photo.jpg boxes.png
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import nnjit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("labels", type=Path)
parser.add_argument("photo")
parser.add_argument("result")
parser.add_argument("--threshold", type=float, default=0.5)
args = parser.parse_args()

net = nnjit.load(args.model)
_, height, width, _ = net.inputs[0].shape
photo = ImageOps.exif_transpose(Image.open(args.photo)).convert("RGB")
boxes, classes, scores, _ = net.run(np.asarray(photo.resize((width, height)))[None]).values()

labels = args.labels.read_text(encoding="utf-8-sig").splitlines()
canvas = ImageDraw.Draw(photo)
for box, index, score in zip(boxes[0], classes[0], scores[0], strict=True):
    if score >= args.threshold:
        top, left, bottom, right = box * (2 * [photo.height, photo.width])
        caption = f"{labels[int(index)]} {score:.0%}"
        canvas.rectangle((left, top, right, bottom), outline="red", width=3)
        canvas.text((left + 6, top + 4), caption, "white", font_size=16, stroke_width=2, stroke_fill="red")
        print(caption)
photo.save(args.result)
