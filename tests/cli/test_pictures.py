import numpy as np
import pytest
from PIL import ExifTags, Image

from nnjit import InputError, Quantization, TensorInfo
from nnjit.cli.pictures import PictureOptions, Scale, read_picture

PIXELS = np.arange(6 * 8 * 3, dtype=np.uint8).reshape(6, 8, 3)
GREY = PIXELS[..., 0]


@pytest.fixture
def read(tmp_path):
    def read(image, shape=(1, 6, 8, 3), dtype="uint8", quantization=None, saving=None, **options):
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
            tmp_path / "p.png", **saving or {}
        )
        info = TensorInfo("x", shape, np.dtype(dtype), quantization)
        result = read_picture(tmp_path / "p.png", info, None, PictureOptions(**options))
        assert result.dtype == dtype
        return result

    return read


@pytest.mark.parametrize(
    ("image", "shape", "expected"),
    [
        (PIXELS, (1, 6, 8, 3), PIXELS[None]),
        (PIXELS, (None, 3, None, None), PIXELS.transpose(2, 0, 1)[None]),
        (PIXELS, (2, 6, 8, 3), np.stack([PIXELS, PIXELS])),
        (PIXELS, (3, 6, 8), PIXELS.transpose(2, 0, 1)),
        (PIXELS, (6, 8, 3), PIXELS),
        (GREY, (1, 1, 6, 8), GREY[None, None]),
        (GREY, (1, 6, 8), GREY[None]),
        (GREY, (6, 8), GREY),
        (GREY, (6, 8, 3), np.dstack([GREY] * 3)),
        (GREY.astype(np.uint16) * 257, (6, 8), GREY),
        (np.full((50, 70, 3), 9, np.uint8), (6, 8, 1), np.full((6, 8, 1), 9)),
    ],
)
def test_layouts_and_depths(read, image, shape, expected):
    np.testing.assert_array_equal(read(image, shape), expected.astype(np.uint8), strict=True)


def test_a_palette_gives_its_colours(read):
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    image.putpalette(PIXELS.tobytes())
    np.testing.assert_array_equal(read(image)[0], PIXELS)
    assert read(image, saving={"transparency": 0})[0, 0, :2].tolist() == [[255] * 3, [3, 4, 5]]


def test_what_is_transparent_lies_on_white(read):
    image = np.dstack([PIXELS, np.full((6, 8), 255, np.uint8)])
    image[0, :, 3] = 0
    result = read(image)[0]
    assert (result[0] == 255).all() and (result[1:] == PIXELS[1:]).all()
    np.testing.assert_array_equal(read(image, (6, 8, 4)), image)


def test_exif_turns_the_picture_upright(read):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # To be turned clockwise.
    np.testing.assert_array_equal(read(np.rot90(PIXELS), saving={"exif": exif})[0], PIXELS)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, PIXELS / 255),
        ({"scale": Scale.raw, "bgr": True}, PIXELS[..., ::-1]),
        ({"scale": Scale.imagenet}, (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        (
            {"scale": Scale.imagenet, "bgr": True},
            (PIXELS[..., ::-1] / 255 - [0.406, 0.456, 0.485]) / [0.225, 0.224, 0.229],
        ),
        ({"mean": (1, 2, 3)}, PIXELS - np.array([1, 2, 3])),
        ({"mean": (127,), "std": (128,)}, (PIXELS - 127.0) / 128),
        ({"dtype": "int8"}, PIXELS - 128.0),
        (
            {"dtype": "int8", "scale": Scale.unit, "quantization": Quantization(1 / 255, 5)},
            (PIXELS + 5.0).clip(max=127),
        ),
    ],
)
def test_scaling(read, options, expected):
    np.testing.assert_allclose(read(PIXELS, **{"dtype": "float32"} | options)[0], expected, atol=1e-6)


def test_refusals(read, tmp_path):
    for shape in [(1, 640), (1, 16, 16, 16), None]:
        with pytest.raises(InputError, match="is a picture, but input 'x'"):
            read(PIXELS, shape)
    with pytest.raises(InputError, match="has the type bool"):
        read(PIXELS, dtype="bool", scale=Scale.unit)
    for dtype in (np.float32, np.int32):
        with pytest.raises(InputError, match="no fixed range"):
            read(GREY.astype(dtype), saving={"format": "TIFF"})
    with pytest.raises(InputError, match="one per channel"):
        read(GREY, (6, 8), scale=Scale.imagenet)
    (tmp_path / "cut.png").write_bytes((tmp_path / "p.png").read_bytes()[:50])
    with pytest.raises(InputError, match="cannot read the picture"):
        read_picture(tmp_path / "cut.png", TensorInfo("x", (6, 8), np.dtype("uint8")), None, PictureOptions())
