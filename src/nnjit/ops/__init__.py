"""The operator set: each operator once, with its attributes, shape rule, reference and decomposition.

Classes are operators. Lower-case functions build nodes, and skip those that would change nothing.
Import each from the module of its family.
"""

from nnjit.ops import elementwise  # noqa: F401 - gives `Value` its arithmetic
