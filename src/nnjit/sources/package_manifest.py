"""A package's MANIFEST and its configuration file."""

from __future__ import annotations

import json
import re
import unicodedata
from dataclasses import dataclass
from typing import Any, NamedTuple

from nnjit.errors import ModelError, UnsupportedError, require
from nnjit.types import Settings

MANIFEST = "metadata/MANIFEST"

_BACKENDS = {
    **dict.fromkeys(("cpu", "ruy", "xnnpack", "acl_neon"), ("cpu",)),
    **dict.fromkeys(("acl_cl", "gpu_cl"), ("cuda", "opencl")),
}


class Address(NamedTuple):
    """A position among one model's inputs, or among its outputs."""

    model: int
    position: int

    def __str__(self) -> str:
        return f"{self.model}:0:{self.position}"


@dataclass(frozen=True)
class Manifest:
    version: str
    models: tuple[str, ...]
    config: str | None
    inputs: tuple[Address, ...] | None
    outputs: tuple[Address, ...] | None
    connections: tuple[tuple[Address, Address], ...]
    """Each output that feeds an input, with that input."""


def parse_manifest(content: bytes) -> Manifest:
    try:
        fields = json.loads(content)  # This also reads a byte-order mark, and UTF-16.
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{MANIFEST} is not JSON: {error}") from error
    require(isinstance(fields, dict), f"{MANIFEST} is not a JSON object")
    version = [
        str(fields.get(f"{part}-version", int(part == "major"))) for part in ("major", "minor", "patch")
    ]
    if version[0].strip() not in ("1", "1.0"):
        raise UnsupportedError(f"the package has major version {version[0]!r}; nnjit reads version 1")
    models, types, configs = (_list(fields, key, str) for key in ("models", "model-types", "configs"))
    require(models, f"{MANIFEST} lists no models")
    require(len(types) in (0, len(models)), f"{MANIFEST} has {len(models)} models but {len(types)} types")
    if foreign := [repr(kind) for kind in dict.fromkeys(types) if kind.lower() not in ("tflite", "circle")]:
        raise UnsupportedError(
            f"models of type {', '.join(foreign)} are vendor binaries, which nnjit cannot run"
        )
    inputs, outputs = (
        tuple(map(_address, _list(fields, key, str))) if key in fields else None
        for key in ("pkg-inputs", "pkg-outputs")
    )
    connections = tuple(
        (_address(entry.get("from")), _address(target))
        for entry in _list(fields, "model-connect", dict)
        for target in _list(entry, "to", str)
    )
    config = inner_path(f"metadata/{inner_path(configs[0])}") if configs else None
    return Manifest(".".join(version), tuple(map(inner_path, models)), config, inputs, outputs, connections)


def parse_config(content: bytes) -> Settings:
    lines = content.decode(json.detect_encoding(content), errors="replace").splitlines()
    pairs = (line.partition("#")[0].partition("=") for line in lines)
    config = {key.strip().upper(): value.strip().strip("\"'") for key, _, value in pairs}
    threads = config.get("NUM_THREADS") or "-1"
    require(re.fullmatch(r"[-+]?\d{1,9}", threads), f"NUM_THREADS must be a number, got {threads!r}")
    backends = (
        ours for name in config.get("BACKENDS", "").split(";") for ours in _BACKENDS.get(name.strip(), ())
    )
    is_half = config.get("FP16_ENABLE", "").lower() not in ("", "0", "false", "off", "no")
    return Settings(
        tuple(dict.fromkeys(backends)),
        int(threads) if int(threads) > 0 else None,
        "float16" if is_half else None,
    )


def inner_path(path: str) -> str:
    """`path` in one spelling, whichever system wrote it. It must stay below its root."""
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    escapes = ".." in parts or re.match(r"[/\\]|[A-Za-z]:", path)
    require(not escapes, f"the path {path!r} leads outside the package")
    require(not re.search("[\0\ud800-\udfff]", path), f"the path {path!r} is not valid")
    return "/".join(part for part in parts if part not in ("", "."))


def _list(fields: dict[str, Any], key: str, kind: type) -> list[Any]:
    items = fields.get(key, [])
    fits = isinstance(items, list) and all(isinstance(item, kind) for item in items)
    require(fits, f"{key!r} in {MANIFEST} must be a list of {'strings' if kind is str else 'objects'}")
    return list(items)


def _address(text: object) -> Address:
    match = re.fullmatch(r"(\d{1,9}):0+:(\d{1,9})", str(text).replace(" ", ""))
    if match is None:
        raise ModelError(f"{text!r} is not an address of the form 'model:0:position'")
    return Address(int(match[1]), int(match[2]))
