"""Shows whether a refactoring changed the generated code: `python -m tests.same_ir REVISION [MODEL ...]`.

It loads each model with the working tree and with REVISION, and compares the functions that reach LLVM.
The default models are the test cases and, with `NNJIT_CORPUS`, the corpus.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

_REPOSITORY = Path(__file__).parents[1]


def functions_by_model(source, models):
    """Return the digests of each model's functions, as the package in `source` generates them."""
    settings = {"PYTHONPATH": str(source), "NNJIT_CACHE_MB": "0", "NNJIT_COMPILE_PROCESSES": "0"}
    command = [sys.executable, "-P", __file__, "--record", *map(str, models)]
    return json.loads(subprocess.check_output(command, env=os.environ | settings))


def _record(models):
    """Print the digests as JSON. It watches llvmlite, and so needs to know nothing of nnjit's layout."""
    from llvmlite import binding

    import nnjit

    parse, texts, digests = binding.parse_assembly, [], {}
    binding.parse_assembly = lambda text: (texts.append(text), parse(text))[1]
    warnings.simplefilter("ignore")
    for model in models:
        texts.clear()
        with suppress(nnjit.Error):
            nnjit.load(model, threads=2).close()
        bodies = re.findall(r"^define [^(]*(.*?)^}", "\n".join(texts), re.DOTALL | re.MULTILINE)
        digests[model] = sorted({hashlib.sha256(body.encode()).hexdigest() for body in bodies})
    json.dump(digests, sys.stdout)


def _default_models():
    models = sorted((_REPOSITORY / "tests" / "cases").glob("*/model.*"))
    if corpus := os.environ.get("NNJIT_CORPUS"):
        models += sorted(path for kind in ("onnx", "tflite") for path in Path(corpus).glob(f"*/*.{kind}"))
    return models


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("models", nargs="*", type=Path)
    arguments = parser.parse_args()
    models = arguments.models or _default_models()
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", arguments.revision, "src"], cwd=_REPOSITORY)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        before = functions_by_model(Path(folder, "src"), models)
    after = functions_by_model(_REPOSITORY / "src", models)
    changed = [model for model in before if before[model] != after[model]]
    for model in changed:
        old, new = set(before[model]), set(after[model])
        print(f"{model}: {len(old - new)} of {len(old)} functions are gone, and {len(new - old)} are new")
    print(f"{len(models)} models, {sum(map(len, after.values()))} functions, {len(changed)} models differ")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(_record(sys.argv[2:]) if sys.argv[1:2] == ["--record"] else main())
