"""`nnjit run`"""

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from nnjit import InputError
from nnjit.cli.classes import best_classes, class_scores, read_labels
from nnjit.cli.feeding import Feeding
from nnjit.cli.loading import Loading
from nnjit.cli.output import AsJson, describe_type, print_json, say
from nnjit.types import Array, DType, is_float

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
    names = read_labels(labels) if labels else []
    with loading.load() as network:
        inputs = feeding.arrays(network.inputs)
        with loading.progress("running"):
            results = network.run(inputs, outputs=output or None)
        quantizations = {info.name: info.quantization for info in network.outputs}
        keys = {}
        for info in network.outputs:
            if info.map_types and results.get(info.name) is not None:
                keys[info.name], results[info.name] = _as_table(results[info.name], *info.map_types)
    arrays = dict(_flatten(results))
    if save:
        _save(save, arrays | {f"{name}.keys": array for name, array in keys.items()})
    reports = {name: _describe(array) for name, array in arrays.items()}
    for name, array in keys.items():
        reports[name]["keys"] = array
    if top or labels:
        for name, scores in class_scores(arrays, names).items():
            known = names or [*map(str, keys.get(name, ()))]
            reports[name]["top"] = best_classes(scores, quantizations.get(name), known, top or 5)
    if as_json:
        print_json({"outputs": reports})
    else:
        for name, report in reports.items():
            _show(name, report)


def _as_table(result: Any, key_type: DType, value_type: DType) -> tuple[Array, Array]:
    """The keys of a map or of a list of maps, and a row of values for each map."""
    maps = result if isinstance(result, list) else [result]
    keys = list(dict.fromkeys(key for entries in maps for key in entries))
    rows = [[entries.get(key, 0) for key in keys] for entries in maps]
    return np.array(keys, key_type), np.array(rows, value_type).reshape(len(maps), len(keys))


def _flatten(results: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    for name, result in results.items():
        if isinstance(result, list):
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(result))
        elif result is not None:
            yield name, result


def _save(path: Path, arrays: Mapping[str, Array]) -> None:
    arrays = {name: _in_numpy_type(array) for name, array in arrays.items()}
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


def _in_numpy_type(array: Array) -> Array:
    """`np.load` would need a pickle for strings, and would give raw bytes for bfloat16 and its kin."""
    if array.dtype.hasobject:
        return array.astype(str)
    if array.dtype.type.__module__ != "numpy":
        return array.astype(np.float32 if is_float(array.dtype) else np.int8)
    return array


def _describe(array: Array) -> dict[str, Any]:
    report: dict[str, Any] = {"dtype": array.dtype.name, "shape": array.shape}
    if array.size and array.dtype.kind not in "OUc":
        numbers = array.astype(np.float64)
        with np.errstate(all="ignore"):
            report |= {"min": numbers.min(), "max": numbers.max(), "mean": numbers.mean()}
    return report | ({"values": array} if array.size <= _JSON_VALUES else {})


def _show(name: str, report: Mapping[str, Any]) -> None:
    parts = [name, describe_type(report["dtype"], report["shape"])]
    if "values" in report and report["values"].size <= _SHOWN_VALUES:
        values = report["values"].ravel().tolist()
        parts.append(" ".join(f"{v:.6g}" if isinstance(v, float) else repr(v) for v in values))
    elif "top" not in report:
        parts += [f"{key} {report[key]:.6g}" for key in ("min", "max", "mean") if key in report]
    if "keys" in report and report["keys"].size <= _SHOWN_VALUES:
        parts.append(f"keys {' '.join(map(repr, report['keys'].tolist()))}")
    say("  ".join(parts))
    for sample, ranking in enumerate(report.get("top", ())):
        if len(report["top"]) > 1:
            say(f"sample {sample}")
        for entry in ranking:
            say(f"{entry['score']:10.4f}  {entry['index']:>5}  {entry['label'] or ''}".rstrip())
