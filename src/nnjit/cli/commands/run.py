"""`nnjit run`"""

import codecs
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from nnjit import InputError, Quantization
from nnjit.cli.feeding import Feeding
from nnjit.cli.loading import Loading
from nnjit.cli.output import AsJson, describe_type, print_json, progress, say
from nnjit.graph import Array

_SHOWN_VALUES, _JSON_VALUES = 8, 1024


def run(
    loading: Loading,
    feeding: Feeding,
    top: Annotated[int | None, typer.Option(min=1, help="List this many best classes.")] = None,
    labels: Annotated[Path | None, typer.Option(help="Class names, one a line. Implies --top 5.")] = None,
    output: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Return this tensor, which may be an inner one.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(help="Write the outputs to a .npz file, or one to .npy.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a model once and show its outputs."""
    names = _read_labels(labels) if labels else []
    with loading.load() as network:
        inputs = feeding.arrays(network.inputs)
        with progress("Running"):
            arrays = dict(_flatten(network.run(inputs, outputs=output or None)))
        quantizations = {info.name: info.quantization for info in network.outputs}
    if save:
        _save(save, arrays)
    reports = {name: _describe(array) for name, array in arrays.items()}
    if top or labels:
        for name, scores in _class_scores(arrays, names).items():
            reports[name]["top"] = _rank(_dequantize(scores, quantizations.get(name)), top or 5, names)
    if as_json:
        print_json({"outputs": reports})
    else:
        for name, report in reports.items():
            _show(name, report)


def _read_labels(path: Path) -> list[str]:
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        labels = [line.strip() for line in data.decode(encoding).rstrip().splitlines()]
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error.reason} at byte {error.start}") from None
    if not labels:
        raise InputError(f"{path} holds no labels")
    return labels


def _flatten(results: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    for name, result in results.items():
        if isinstance(result, list):
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(result))
        elif result is not None:
            yield name, result


def _save(path: Path, arrays: Mapping[str, Array]) -> None:
    # Strings are saved as text, which needs no pickle to read back.
    arrays = {name: array.astype(str) if array.dtype.hasobject else array for name, array in arrays.items()}
    if path.suffix.lower() != ".npy":
        with zipfile.ZipFile(path, "w") as archive:  # `np.savez` would take some names for its own options.
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, array)
    elif len(arrays) == 1:
        with path.open("wb") as file:
            np.save(file, next(iter(arrays.values())))
    else:
        raise InputError(f"a .npy file holds one array, but there are {len(arrays)} outputs. Save to .npz")


def _describe(array: Array) -> dict[str, Any]:
    report: dict[str, Any] = {"dtype": array.dtype.name, "shape": array.shape}
    if array.size and array.dtype.kind not in "OUc":
        numbers = array.astype(np.float64)
        with np.errstate(all="ignore"):
            report |= {"min": numbers.min(), "max": numbers.max(), "mean": numbers.mean()}
    return report | ({"values": array} if array.size <= _JSON_VALUES else {})


def _class_scores(arrays: Mapping[str, Array], labels: list[str]) -> dict[str, Array]:
    """The outputs with one score for each class of each sample, as matrices."""
    vectors = {
        name: array.reshape(len(array) if array.ndim > 1 else 1, -1)
        for name, array in arrays.items()
        if array.size > 1 and array.dtype.kind not in "OUc" and sum(size > 1 for size in array.shape[1:]) <= 1
    }
    # Some classifiers put a background class first, and some label files do.
    fitting = {n: v for n, v in vectors.items() if not labels or abs(v.shape[1] - len(labels)) <= 1}
    if not fitting:
        found = ", ".join(f"{name!r} {list(array.shape)}" for name, array in arrays.items())
        raise InputError(f"no output holds scores for {len(labels) or 'a list of'} classes; there is {found}")
    return fitting


def _dequantize(scores: Array, quantization: Quantization | None) -> Array:
    values = scores.astype(np.float64)
    return (values - quantization.zero_point) * quantization.scale if quantization else values


def _rank(scores: Array, count: int, labels: list[str]) -> list[list[dict[str, Any]]]:
    names = ["background", *labels][-scores.shape[1] :] if labels else [None] * scores.shape[1]
    return [
        [{"index": i, "label": names[i], "score": row[i]} for i in np.argsort(-row, kind="stable")[:count]]
        for row in scores
    ]


def _show(name: str, report: Mapping[str, Any]) -> None:
    parts = [name, describe_type(report["dtype"], report["shape"])]
    if "values" in report and report["values"].size <= _SHOWN_VALUES:
        parts.append(
            " ".join(
                f"{v:.6g}" if isinstance(v, float) else repr(v) for v in report["values"].ravel().tolist()
            )
        )
    elif "top" not in report:
        parts += [f"{key} {report[key]:.6g}" for key in ("min", "max", "mean") if key in report]
    say("  ".join(parts))
    for sample, ranking in enumerate(report.get("top", ())):
        if len(report["top"]) > 1:
            say(f"sample {sample}")
        for entry in ranking:
            say(f"{entry['score']:10.4f}  {entry['index']:>5}  {entry['label'] or ''}".rstrip())
