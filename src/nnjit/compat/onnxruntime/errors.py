"""The exceptions of `onnxruntime.capi.onnxruntime_pybind11_state`, as names for those that nnjit raises."""

import nnjit

__all__ = [
    "EPFail", "EngineError", "Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "NoModel",
    "NoSuchFile", "NotImplemented", "RuntimeException",
]  # fmt: skip

Fail = RuntimeException = nnjit.Error
EPFail = EngineError = nnjit.BackendError
InvalidArgument = nnjit.InputError
InvalidGraph = InvalidProtobuf = NoModel = nnjit.ModelError
NoSuchFile = FileNotFoundError
NotImplemented = nnjit.UnsupportedError
