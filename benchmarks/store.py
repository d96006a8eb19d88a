"""Where the benchmark's files come from: the corpus, Hugging Face, an export or a quantiser."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import platformdirs

from benchmarks.families.model import Model

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class Unavailable(Exception):
    """This machine cannot get a model."""


def corpus_file(name: str) -> Path:
    if not (folder := os.environ.get("NNJIT_CORPUS")):
        raise Unavailable("set NNJIT_CORPUS to the folder of the model corpus")
    return Path(folder, name)


@dataclass(frozen=True)
class Store:
    """Makes each file once, and keeps it in `NNJIT_MODELS`."""

    batch: int = 1
    random_weights: bool = False
    """Build the architectures without downloading anything."""

    def timm(self, name: str) -> Path:
        """A name with a tag, as in `resnet18.a1_in1k`, has trained weights."""
        architecture, _, tag = name.partition(".")
        stem = architecture + (f"_batch{self.batch}" if self.batch != 1 else "")
        random = self.random_weights or not tag
        return self._keep(stem, random, lambda path: self._export(name, path, random))

    def language_model(self, repository: str, precision: str) -> Path:
        """The folder that ONNX Runtime GenAI's builder writes."""

        def build(path: Path) -> None:
            options = (
                "-m",
                repository,
                "-p",
                precision,
                "-e",
                "cpu",
                "-o",
                path,
                "-c",
                f"{path.parent}/builder",
            )
            _run_python(
                "-m", "onnxruntime_genai.models.builder", *options, "--extra_options", "hf_token=false"
            )

        return self._keep(f"{Path(repository).name}_{precision}", False, build, "genai")

    def gguf(self, repository: str, kind: str) -> Path:
        """llama.cpp's form of the same model, in `Q4_0` or `Q8_0`."""
        if not (source := os.environ.get("NNJIT_LLAMA_CPP")):
            raise Unavailable("set NNJIT_LLAMA_CPP to llama.cpp's source, for its converter")

        def convert(path: Path) -> None:
            from huggingface_hub import snapshot_download

            folder = snapshot_download(repository, allow_patterns=["*.json", "*.txt", "model.safetensors"])
            _run_python(Path(source, "convert_hf_to_gguf.py"), folder, "--outtype=f16", f"--outfile={path}")

        def quantize(path: Path) -> None:
            _run_python(Path(__file__).with_name("language_engines.py"), "quantize", wide, path, kind)

        wide = self._keep(Path(repository).name, False, convert, "gguf")
        return self._keep(f"{wide.stem}_{kind}", False, quantize, "gguf")

    def minilm(self) -> Path:
        if self.random_weights:
            return self._keep("minilm", True, lambda path: self._export("minilm", path, True))
        return self._keep("minilm", False, lambda path: _download_minilm("model.onnx", path))

    def minilm_quantized(self) -> Path:
        if self.random_weights:
            return self._keep(
                "minilm_q",
                True,
                lambda path: _quantize_dynamic(self.minilm(), path, per_channel=True, reduce_range=True),
            )
        return self._keep("minilm_q", False, lambda path: _download_minilm("model_quantized.onnx", path))

    def written(self, name: str, graph: str, shapes: Mapping[str, tuple[int, ...]]) -> Path:
        """A graph in ONNX's text syntax, with random weights of these shapes."""
        return self._keep(name, False, lambda path: _write(graph, shapes, path))

    def timm_qdq(self, name: str) -> Path:
        source = self.timm(name)
        return self._keep(f"{source.stem}_qdq", False, lambda path: _quantize_static(source, path))

    def large(self, name: str) -> Path:
        """A model with inputs and their float64 answers beside it."""
        corpus_file("inputs")  # The export reads its photo and its speech there.
        export = partial(_run_exporter, "benchmarks.export_large", name)
        return self._keep(name, False, export, "large") / "model.onnx"

    def quantized_dynamically(self, name: str, source: Path, *, per_channel: bool) -> Path:
        stem = f"{name}_q_per_{'channel' if per_channel else 'tensor'}"
        return self._keep(stem, False, partial(_quantize_dynamic, source, per_channel=per_channel))

    def family(self, model: Model) -> Path:
        export = partial(_run_exporter, "benchmarks.families", model.name)
        return self._keep(model.name, True, export, model.format)

    def _keep(self, stem: str, random: bool, make: Callable[[Path], None], format: str = "onnx") -> Path:
        folder = Path(os.environ.get("NNJIT_MODELS") or platformdirs.user_cache_dir("nnjit-benchmarks"))
        path = folder / f"{stem}{'_random' * random}.{format}"
        if not path.exists():
            print(f"making {path}", file=sys.stderr)
            folder.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_suffix(f".{os.getpid()}.{format}")
            try:
                make(unfinished)
                unfinished.replace(path)
            except (ImportError, OSError) as error:
                raise Unavailable(f"cannot make {path.name}: {error}") from error
            finally:
                shutil.rmtree(unfinished) if unfinished.is_dir() else unfinished.unlink(missing_ok=True)
        return path

    def _export(self, name: str, path: Path, random: bool) -> None:
        options = f"--batch={self.batch}", *["--random-weights"] * random
        _run_exporter("benchmarks.export", name, path, *options)


def _run_exporter(module: str, name: str, path: Path, *options: str) -> None:
    _run_python("-P", "-m", module, name, path, *options)


def export_python() -> str:
    """Return the Python that has the exporters, and the peers that nnjit's own environment lacks."""
    return os.environ.get("NNJIT_EXPORT_PYTHON", sys.executable)


def _run_python(*arguments: object) -> None:
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_DISABLE_TELEMETRY": "1"}
    result = subprocess.run(
        [export_python(), *map(str, arguments)], capture_output=True, text=True, env=environment
    )
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise Unavailable(f"the export failed (NNJIT_EXPORT_PYTHON picks the Python): {cause}")


def _write(graph: str, shapes: Mapping[str, tuple[int, ...]], path: Path) -> None:
    import onnx.parser

    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    for name, shape in shapes.items():
        weights = rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, path)


def _download_minilm(file: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), path)


def _quantize_dynamic(source: Path, path: Path, **options: bool) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, path, **options)


def _quantize_static(source: Path, path: Path) -> None:
    """QDQ, per channel, with uint8 activations. Noise calibrates it, as only its speed matters."""
    import onnx
    from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static

    (image,) = onnx.load(source).graph.input
    shape = [dim.dim_value for dim in image.type.tensor_type.shape.dim]
    rng = np.random.default_rng(0)
    batches = ({image.name: rng.standard_normal(shape, np.float32)} for _ in range(max(1, 4 // shape[0])))

    class Noise(CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    quantize_static(
        source, path, Noise(), QuantFormat.QDQ, per_channel=True, activation_type=QuantType.QUInt8
    )
