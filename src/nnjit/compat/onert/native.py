"""The plain types of `onert.native.libnnfw_api_pybind`."""

from dataclasses import dataclass, field
from enum import Enum

from nnjit.compat.onert import errors as exception

__all__ = ["exception", "prepare_config", "tensorinfo"]


@dataclass
class tensorinfo:
    """A dynamic dimension is -1."""

    dtype: str | None = None
    rank: int = 0
    dims: list[int] = field(default_factory=list)


class prepare_config(Enum):
    PREPARE_CONFIG_PROFILE = 0
    ENABLE_INTERNAL_OUTPUT_ALLOC = 1
