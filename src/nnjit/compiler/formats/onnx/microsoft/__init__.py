"""The operators of `com.microsoft`, by family. ONNX Runtime's CPU kernels are their specification.

Importing a module registers its operators. Only a model that uses the domain imports this package.
"""

from nnjit.compiler.formats.onnx.microsoft import (  # noqa: F401
    activations,
    attention,
    blockwise,
    embedding,
    normalization,
    products,
    qlinear,
    recurrent,
    windows,
)
