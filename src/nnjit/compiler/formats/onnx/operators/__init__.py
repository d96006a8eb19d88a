"""One function for each ONNX operator, by family. Importing a module registers its operators.

An argument that moved from an attribute to an input is accepted in both places.
"""

from nnjit.compiler.formats.onnx.operators import (  # noqa: F401
    activations,
    attention,
    casts,
    control,
    elementwise,
    generators,
    indexing,
    legacy,
    linear_attention,
    matmuls,
    ml,
    movement,
    normalization,
    qlinear,
    quantization,
    recurrent,
    reductions,
    sampling,
    sequences,
    signal,
    strings,
    windows,
)
