"""Execution providers as backends."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import nnjit
from nnjit.compat._shared import usable_backends

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

ProviderList: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]] | None
OptionList: TypeAlias = Sequence[Mapping[str, Any]] | None
Providers: TypeAlias = dict[str, dict[str, str]]


def get_all_providers() -> list[str]:
    return [_CUDA, _CPU]


def get_available_providers() -> list[str]:
    return [_CUDA, _CPU] if "cuda" in usable_backends() else [_CPU]


def get_device() -> str:
    return "GPU" if _CUDA in get_available_providers() else "CPU"


def choose_providers(providers: ProviderList, options: OptionList) -> Providers:
    """Those that nnjit has, with their options. The CPU is always among them."""
    if options and len(options) != len(providers or ()):
        raise nnjit.InputError("provider_options needs one entry for each provider")
    chosen: Providers = {}
    for index, entry in enumerate(providers or ()):
        name, settings = (entry, options[index] if options else {}) if isinstance(entry, str) else entry
        if name == _CPU or name in get_available_providers():
            chosen.setdefault(name, {key: str(value) for key, value in settings.items()})
        else:
            message = f"the provider {name!r} is not available; nnjit has {get_available_providers()} here"
            warnings.warn(message, nnjit.Warning, stacklevel=4)
    chosen.setdefault(_CPU, {})
    return chosen


def device_for(providers: Providers) -> int | None:
    """Return the number of the CUDA device that they use, if any."""
    return int(providers[_CUDA].get("device_id", 0)) if _CUDA in providers else None


def backends_for(providers: Providers) -> list[str]:
    return [*("cpu" if name == _CPU else f"cuda:{device_for(providers)}" for name in providers), "reference"]
