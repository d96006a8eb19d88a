"""`python -m nnjit.compat SCRIPT [ARGS]` runs a program on the drop-ins, and its Python children too."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

_USAGE = """\
usage: python -m nnjit.compat SCRIPT [ARGS]
       python -m nnjit.compat -m MODULE [ARGS]

Runs a Python program in which onnxruntime, LiteRT, PyArmNN and onert are nnjit's drop-ins."""


def main(arguments: list[str]) -> NoReturn:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_USAGE, file=sys.stdout if arguments else sys.stderr)
        sys.exit(0 if arguments else 2)
    # Python imports `sitecustomize` as it starts, and every child inherits the path that has ours.
    folders = str(Path(__file__).with_name("_startup")), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    command = [sys.executable, *arguments]
    if os.name == "nt":  # There `execv` returns to the shell at once.
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)


if __name__ == "__main__":
    main(sys.argv[1:])
