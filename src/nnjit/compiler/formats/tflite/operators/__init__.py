"""What each operator means, by family. TFLite's reference kernels are the definition."""

from nnjit.compiler.formats.tflite.operators import (  # noqa: F401 - importing a module registers its operators
    control,
    elementwise,
    images,
    indexing,
    movement,
    products,
    recurrent,
    reductions,
    windows,
)
