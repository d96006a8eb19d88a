"""CUDA C++ to machine code. It needs neither a GPU nor a driver."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nnjit.errors import BackendError
from nnjit.lazy import importing
from nnjit.runtime.threads import map_on_threads

INSTALL = 'Install it from a clone with: pip install ".[cuda]"'


class Nvrtc:
    def __init__(self, capability: int) -> None:
        """`capability` is 90 for compute capability 9.0."""
        try:
            with importing:
                from cuda.bindings import nvrtc

            self._api = nvrtc
            major, minor = self._call(nvrtc.nvrtcVersion)
            (supported,) = self._call(nvrtc.nvrtcGetSupportedArchs)
        except (ImportError, RuntimeError) as error:
            raise BackendError(f"NVIDIA's compiler NVRTC could not be loaded. {INSTALL}") from error
        if capability not in supported:
            raise BackendError(
                f"NVRTC {major}.{minor} does not know compute capability {capability / 10}. "
                "Upgrade it with: pip install --upgrade nvidia-cuda-nvrtc"
            )
        architecture = f"sm_{capability}" + "a" * (capability == 90)  # which adds warp groups
        self.description = f"NVRTC {major}.{minor} {architecture}"
        # Contraction would make a result depend on what it is fused with. The generators spell out fma.
        self._options = [f"--gpu-architecture={architecture}".encode(), b"--fmad=false", b"--std=c++17"]

    def translate(self, sources: Sequence[str]) -> list[bytes]:
        """Return the machine code of each module. They compile on all cores."""
        return map_on_threads(self.compile, sources)

    def compile(self, text: str) -> bytes:
        api = self._api
        (program,) = self._call(api.nvrtcCreateProgram, text.encode(), b"nnjit.cu", 0, [], [])
        try:
            if api.nvrtcCompileProgram(program, len(self._options), self._options)[0]:
                log = self._read(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog, program)
                raise BackendError(
                    f"NVRTC could not compile a kernel. Use backends=['cpu'], and please report this:\n"
                    f"{log.rstrip(bytes(1)).decode(errors='replace')[:2000]}"
                )
            return self._read(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN, program)
        finally:
            api.nvrtcDestroyProgram(program)

    def _read(self, measure: Any, fetch: Any, program: Any) -> bytes:
        content = bytearray(*self._call(measure, program))
        self._call(fetch, program, content)
        return bytes(content)

    @staticmethod
    def _call(function: Any, *arguments: Any) -> list[Any]:
        status, *results = function(*arguments)
        if status:
            raise BackendError(f"{function.__name__} failed with {status.name}")
        return list(results)
