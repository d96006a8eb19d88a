"""The backend that runs every operator by its NumPy reference: slow, and plainly right."""

from nnjit.backends.reference.backend import ReferenceBackend, run_node

__all__ = ["ReferenceBackend", "run_node"]
