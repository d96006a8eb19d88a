"""Image files as model inputs."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nnjit import InputError, TensorInfo
from nnjit.types import Array, is_float

if TYPE_CHECKING:
    from PIL.Image import Image

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class Scale(StrEnum):
    """What pixel values from 0 to 255 become."""

    unit = "unit"
    signed = "signed"
    imagenet = "imagenet"
    raw = "raw"


_MEAN_AND_DEVIATION = {
    Scale.unit: ((0.0,), (255.0,)),
    Scale.signed: ((127.5,), (127.5,)),
    Scale.imagenet: ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    Scale.raw: ((0.0,), (1.0,)),
}


@dataclass(frozen=True)
class PictureOptions:
    """A pixel becomes (pixel - mean) / std. `mean` and `std` override those of `scale`."""

    scale: Scale | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    bgr: bool = False


def read_picture(
    path: Path, info: TensorInfo, shape: tuple[int, ...] | None, options: PictureOptions
) -> Array:
    """The picture resized and laid out for `info`, and repeated to fill a batch. Open sizes stay its own."""
    from PIL.Image import Resampling

    image = _open_upright(path)
    if not (is_float(info.dtype) or info.dtype.kind in "iu"):
        raise InputError(f"{path} is a picture, but input {info.name!r} has the type {info.dtype}")
    declared = shape or info.shape or ()
    axes = _name_axes(declared)
    if axes is None:
        raise InputError(f"{path} is a picture, but input {info.name!r} has the shape {list(declared)}")
    sizes = dict(zip(axes, declared, strict=True))
    image = _in_mode(image, _MODES[sizes.get("c", 1) or 3])
    image = image.resize((sizes["w"] or image.width, sizes["h"] or image.height), Resampling.BILINEAR)
    pixels = np.asarray(image).reshape(1, image.height, image.width, -1)
    if options.bgr and pixels.shape[-1] >= 3:
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[-1]]]
    values = _convert(pixels, info, options).repeat(sizes.get("n") or 1, axis=0)
    order = axes + "".join(axis for axis in "nc" if axis not in axes)
    values = values.transpose(["nhwc".index(axis) for axis in order])
    return np.ascontiguousarray(values.reshape(values.shape[: len(axes)]))


def _name_axes(shape: tuple[int | None, ...]) -> str | None:
    """The first usual layout that puts 1, 3 or 4 channels where `shape` has them."""
    layouts = {2: ["hw"], 3: ["hwc", "nhw", "chw"], 4: ["nhwc", "nchw"]}.get(len(shape), [])
    for axes in layouts:
        sizes = dict(zip(axes, shape, strict=True))
        has_room = all(size is None or size > 1 for size in (sizes["h"], sizes["w"]))
        if has_room and sizes.get("c", 1) in _MODES and (axes != "nhw" or sizes["n"] in (None, 1)):
            return axes
    return None


def _open_upright(path: Path) -> Image:
    """Turned as its EXIF data says."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except UnidentifiedImageError:
        raise InputError(f"{path} is neither a picture nor a .npy or .npz file") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the picture {path}: {error}") from None
    if file.mode == "F" or (file.mode == "I" and file.format == "TIFF"):
        raise InputError(f"{path} has float or signed pixels, with no fixed range. Give them as a .npy file")
    return image


def _in_mode(image: Image, mode: str) -> Image:
    """What is transparent comes to lie on white, as in a viewer."""
    from PIL import Image

    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def _convert(pixels: Array, info: TensorInfo, options: PictureOptions) -> Array:
    """With no scaling given, floats run from 0 to 1 and an integer type takes the pixels as they are."""
    if not is_float(info.dtype) and not (options.scale or options.mean or options.std):
        return (pixels.astype(np.int16) - (128 if info.dtype == np.int8 else 0)).astype(info.dtype)
    scale = options.scale or (Scale.raw if options.mean or options.std else Scale.unit)
    mean, std = _MEAN_AND_DEVIATION[scale]
    if options.bgr:
        mean, std = mean[::-1], std[::-1]
    mean, std, channels = options.mean or mean, options.std or std, pixels.shape[-1]
    if {len(mean), len(std)} - {1, channels} or 0 in std:
        raise InputError(
            f"input {info.name!r} needs one mean and non-zero std, or one per channel ({channels})"
        )
    values = (pixels - np.array(mean)) / np.array(std)
    if not is_float(info.dtype):
        if info.quantization:
            values = values / info.quantization.scale + info.quantization.zero_point
        values = np.rint(values).clip(np.iinfo(info.dtype).min, np.iinfo(info.dtype).max)
    return np.asarray(values, info.dtype)
