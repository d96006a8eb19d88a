"""What each operator means, by family. TFLite's reference kernels are the definition."""

from nnjit.compiler.formats.tflite.operators import (  # noqa: F401 - importing a module registers its operators
    casts,
    control,
    elementwise,
    hashing,
    images,
    indexing,
    matmuls,
    movement,
    random,
    recurrent,
    reductions,
    segments,
    signal,
    stablehlo,
    windows,
)
