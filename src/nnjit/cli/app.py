"""Joins the commands, and turns every failure into one line."""

import dataclasses
import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

import nnjit
from nnjit.cli.commands import COMMANDS
from nnjit.cli.output import complain


def main() -> None:
    sys.exit(execute(sys.argv[1:]))


def execute(arguments: Sequence[str]) -> int:
    """The exit status: 1 for a failure, 2 for wrong usage."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *details, **more: complain("warning", str(message))
        try:
            return int(_build_app()(list(arguments) or ["--help"], "nnjit", standalone_mode=False) or 0)
        except (nnjit.Error, TimeoutError) as error:
            complain("error", str(error))
        except MemoryError as error:
            complain("error", f"out of memory. {error}")
        except OSError as error:
            message = f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else str(error)
            complain("error", message)
        except Exception as error:
            # Usage errors come from click or from typer's own copy of it, depending on typer's version.
            if not hasattr(error, "format_message"):
                raise
            complain("error", f"{error.format_message()} See --help.")
            return 2
    return 1


def _build_app() -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown")
    app.callback()(_top_level)
    for command in COMMANDS:
        app.command()(_with_option_groups(command))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print("nnjit", nnjit.__version__)
        raise typer.Exit


def _top_level(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run, time and examine ONNX, TFLite, Circle and nnpackage models."""


def _with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each dataclass parameter in its place, so that commands can share options."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        n: p.annotation for n, p in parameters.items() if dataclasses.is_dataclass(p.annotation)
    }
    flat = [
        field.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        for field in (inspect.signature(groups[name]).parameters.values() if name in groups else [parameter])
    ]

    @functools.wraps(command)
    def regrouped(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{each.name: values.pop(each.name) for each in dataclasses.fields(group)})
        command(**values)

    regrouped.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    regrouped.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return regrouped
