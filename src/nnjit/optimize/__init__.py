"""Rewrites that serve every backend: simplification, layout, patterns, integer operators and fusion."""

from nnjit.optimize.integer import float_leftovers
from nnjit.optimize.pipeline import fuse, optimize

__all__ = ["float_leftovers", "fuse", "optimize"]
