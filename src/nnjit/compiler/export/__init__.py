"""Turns a model's programs into a C library, with no C compiler and no linker."""

from nnjit.compiler.export.contents import Sizes
from nnjit.compiler.export.files import check_name, write_library

__all__ = ["Sizes", "check_name", "write_library"]
