"""The options that give a model its inputs."""

import json
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Annotated, Any

import numpy as np
import typer

from nnjit import InputError, TensorInfo
from nnjit.cli.output import complain
from nnjit.cli.pictures import PictureOptions, Scale, read_picture
from nnjit.measure.samples import complete_inputs, sample_shape
from nnjit.types import Array

_NPY, _NPZ = b"\x93NUMPY", b"PK"


def _option(help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Inputs", **more)


@dataclass(frozen=True)
class Feeding:
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            help="Pictures, .npy or .npz files in order, NAME=FILE or NAME=NUMBER. The rest are random."
        ),
    ] = None
    shape: Annotated[
        list[str] | None,
        _option("The sizes of an input with dynamic dimensions.", metavar="[NAME=]1,3,64,64"),
    ] = None
    seed: Annotated[int, _option("For random inputs.", min=0)] = 0
    scale: Annotated[
        Scale | None, _option("Pixels become 0 to 1, -1 to 1, normalised as for ImageNet, or 0 to 255.")
    ] = None
    mean: Annotated[str | None, _option("Subtracted from pixels of 0 to 255.", metavar="X[,X,X]")] = None
    std: Annotated[str | None, _option("Then divides them.", metavar="X[,X,X]")] = None
    bgr: Annotated[bool, typer.Option("--bgr", help="Put blue first.", rich_help_panel="Inputs")] = False

    @property
    def is_given(self) -> bool:
        return bool(self.inputs or self.shape)

    def shapes(self, infos: Sequence[TensorInfo]) -> dict[str, tuple[int, ...]]:
        """A shape with no name is for each input of its rank that has a dynamic dimension."""
        shapes: dict[str, tuple[int, ...]] = {}
        for text in self.shape or ():
            name, _, listed = text.rpartition("=")
            sizes = listed.replace("x", ",").split(",") if listed else []
            if not all(size.strip().isdecimal() for size in sizes):
                raise InputError(f"--shape needs sizes such as 1,3,64,64, not {listed!r}")
            open_inputs = (
                i for i in infos if i.shape is None or (None in i.shape and len(i.shape) == len(sizes))
            )
            if not (names := [name] if name else [info.name for info in open_inputs]):
                raise InputError(
                    f"--shape {text} fits no input: none of rank {len(sizes)} has a dynamic dimension"
                )
            shapes |= dict.fromkeys(names, tuple(map(int, sizes)))
        return shapes

    def arrays(self, infos: Sequence[TensorInfo]) -> dict[str, Array]:
        shapes, by_name = self.shapes(infos), {info.name: info for info in infos}
        given: dict[str, Array] = {}
        unnamed = []
        for text in self.inputs or ():
            name = max((name for name in by_name if text.startswith(f"{name}=")), key=len, default=None)
            if name is not None:
                given[name] = self._read(text[len(name) + 1 :], by_name[name], shapes)
            elif text.startswith("{"):
                unnamed.append(text)
            elif "=" in text and not Path(text).exists():
                raise InputError(f"{text!r} is no file and names no input; the model has {list(by_name)}")
            elif _starts_with(Path(text), _NPZ):
                given |= _read_archive(Path(text), list(by_name))
            else:
                unnamed.append(text)
        free = [info for info in infos if info.name not in given]
        if len(unnamed) > len(free):
            raise InputError(f"{unnamed[len(free)]} is one input too many: the model has {len(infos)}")
        given |= {
            info.name: self._read(text, info, shapes) for text, info in zip(unnamed, free, strict=False)
        }
        if given and (rest := [repr(info.name) for info in free[len(unnamed) :] if not info.optional]):
            complain("note", f"using random values for {', '.join(rest)}")
        return complete_inputs(infos, given, shapes, self.seed)

    def _read(self, text: str, info: TensorInfo, shapes: dict[str, tuple[int, ...]]) -> Any:
        if info.map_types:
            return _read_maps(text, info.name, info.map_types[0].hasobject)
        path, shape = Path(text), shapes.get(info.name)
        if not path.exists() and (number := _parse_number(text)) is not None:
            return _fill(info, shape, number)
        if _starts_with(path, _NPY):
            with _reading(path):
                return np.asarray(np.load(path))
        if _starts_with(path, _NPZ):
            raise InputError(f"{path} is an archive, which names its own arrays. Give it without a name")
        mean, std = _numbers("--mean", self.mean), _numbers("--std", self.std)
        options = PictureOptions(self.scale, mean, std, self.bgr)
        return read_picture(path, info, shape and sample_shape(info, shape), options)


def _starts_with(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, SyntaxError, TokenError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _read_archive(path: Path, names: Sequence[str]) -> dict[str, Array]:
    """Arrays that were saved without names go to the inputs in order."""
    positional = {f"arr_{index}": name for index, name in enumerate(names)}
    with _reading(path), np.load(path) as archive:
        return {key if key in names else positional.get(key, key): archive[key] for key in archive}


def _read_maps(text: str, name: str, has_string_keys: bool) -> Any:
    """A dict or a list of them from JSON, which is `text` itself or the file that it names."""

    def to_map(pairs: list[tuple[str, Any]]) -> dict[Any, Any]:
        return {key if has_string_keys else int(key): value for key, value in pairs}

    try:
        return json.loads(
            text if text.startswith(("{", "[")) else Path(text).read_bytes(), object_pairs_hook=to_map
        )
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot read the map for input {name!r} from JSON: {error}") from None


def _parse_number(text: str) -> float | None:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return None


def _fill(info: TensorInfo, shape: tuple[int, ...] | None, number: float) -> Array:
    shape = sample_shape(info, shape)
    with suppress(OverflowError, ValueError):
        value = np.array(number, info.dtype)
        if info.dtype.kind not in "biu" or value == number:
            return np.full(shape, value)
    raise InputError(f"input {info.name!r} is {info.dtype}, which cannot hold {number}")


def _numbers(option: str, text: str | None) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(","))) if text else ()
    except ValueError:
        raise InputError(f"{option} needs numbers with commas between them, not {text!r}") from None
