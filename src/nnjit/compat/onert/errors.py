"""The exceptions of `onert.native.libnnfw_api_pybind.exception`."""

__all__ = [
    "OnertDeprecatedApiError", "OnertError", "OnertInsufficientOutputError", "OnertInvalidStateError",
    "OnertOutOfMemoryError", "OnertUnexpectedNullError",
]  # fmt: skip


class OnertError(RuntimeError):
    """Any failure. Its cause is nnjit's own error."""


class OnertInvalidStateError(OnertError):
    """A call out of order."""


OnertDeprecatedApiError = OnertInsufficientOutputError = OnertError
OnertOutOfMemoryError = OnertUnexpectedNullError = OnertError
