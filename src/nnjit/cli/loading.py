"""The options that say which model to load, and how."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Annotated, Any

import typer

import nnjit
from nnjit import progress


class Precision(StrEnum):
    float16 = "float16"
    bfloat16 = "bfloat16"
    int8 = "int8"


class Placement(StrEnum):
    ordered = "ordered"
    measured = "measured"


def _option(*names: str, help: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Loading", **more)


def names_in(option: str | None) -> list[str]:
    return [name.strip() for name in option.split(",")] if option else []


Original = Annotated[
    str | None, typer.Option("--against", metavar="MODEL", help="The model that a saved model was made from.")
]


@dataclass(frozen=True)
class Loading:
    model: Annotated[
        str, typer.Argument(help="A model file, a saved model, a package folder, or hf://owner/repo/path.")
    ]
    backends: Annotated[
        str | None,
        _option(
            "--backends", "-b", metavar="NAME,...", help="In order of preference. Default: cpu,reference."
        ),
    ] = None
    threads: Annotated[
        int | None, _option("--threads", "-t", min=1, help="For one run. Default: every usable core.")
    ] = None
    precision: Annotated[Precision | None, _option(help="Allow this type inside the network.")] = None
    float32: Annotated[
        list[str] | None, _option(metavar="NODE", help="Exempt this node or operator from --precision.")
    ] = None
    signature: Annotated[str | None, _option(help="Which of a TFLite model's signatures to use.")] = None
    placement: Annotated[
        Placement | None, _option(help="Take the backends in order, or time them for the quickest plan.")
    ] = None

    @property
    def options(self) -> dict[str, Any]:
        """The keywords for `nnjit.load` that were given, apart from `threads`."""
        given = {
            "backends": names_in(self.backends),
            "precision": self.precision and self.precision.value,
            "hints": dict.fromkeys(self.float32 or (), "float32"),
            "signature": self.signature,
            "placement": self.placement and self.placement.value,
        }
        return {name: value for name, value in given.items() if value}

    @contextmanager
    def load(self, **overrides: Any) -> Iterator[nnjit.Network]:
        with nnjit.Runtime() as runtime:
            yield runtime.load(self.model, threads=self.threads, **self.options | overrides)

    def original(self, against: str | None) -> "Loading":
        """Return what loads the model itself, for other engines to run."""
        if not against and self.model.endswith(".nnjit"):
            raise nnjit.InputError(
                f"to compare {self.model}, name the model that it was made from with --against"
            )
        return replace(self, model=against or self.model)

    def progress(self, doing: str) -> AbstractContextManager[None]:
        return progress.shown(self.model, doing)
