"""Rewrites that serve every backend.

`optimize` applies the `rules` to a whole graph. Then `fuse` groups a backend's partition into kernels, by
those in `fusion`. `pipeline` has the order, and `driver` the loop. `matching`, `reshaping` and `weights`
serve the rules.
"""

from nnjit.compiler.optimize.pipeline import choose_block_operators, fuse, optimize
from nnjit.compiler.optimize.rules.integer import float_leftovers

__all__ = ["choose_block_operators", "float_leftovers", "fuse", "optimize"]
