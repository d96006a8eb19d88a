"""The operator set: each operator once, with its attributes, shape rule, reference and decomposition.

Classes are operators. Lower-case functions build nodes, and skip those that would change nothing.
Import each from the module of its family.

- The scalar language of `Map`: `functions`, `terms` and `maths`.
- What backends compile: `elementwise`, `movement`, `indexing`, `reduction`, `matmuls`, `windows`, `fused`,
  `quantization`, `scan` and `loop`.
- Layers that are spelt in those: `activations`, `detection`, `einsum`, `recurrent` and `resize`.
- The rest are rarer operators, which a backend decomposes or leaves to the reference.
"""

from nnjit.compiler.ops import elementwise  # noqa: F401 - gives `Value` its arithmetic
