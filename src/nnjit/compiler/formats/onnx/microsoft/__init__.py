"""The operators of `com.microsoft`, by family. ONNX Runtime's CPU kernels are their specification.

Importing a module registers its operators. Only a model that uses the domain imports this package.
"""

from nnjit.compiler.formats.onnx.microsoft import (  # noqa: F401
    activations,
    attention,
    blockwise,
    causal_conv,
    embedding,
    experts,
    ggml,
    grouped_attention,
    linear_attention,
    matmuls,
    matrices,
    ngrams,
    normalization,
    qlinear,
    recurrent,
    rotary,
    sampling,
    streams,
    tensors,
    windows,
)
