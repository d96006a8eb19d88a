"""Prints the project's dependencies for pip, with those of the named extras."""

import argparse
import re
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).resolve().parents[1] / "pyproject.toml").read_text(encoding="utf-8"))[
    "project"
]


def lowest(requirement):
    return re.sub(r">=([\d.]+).*", r"==\1", requirement)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*")
    parser.add_argument("--lowest", action="store_true", help="pin each to its lower bound")
    arguments = parser.parse_args()
    extras = (PROJECT["optional-dependencies"][name] for name in arguments.extras)
    for requirement in sum(extras, PROJECT["dependencies"]):
        # One with a marker is optional, and the shell would split it at its spaces.
        if not requirement.startswith(PROJECT["name"]) and ";" not in requirement:
            print(lowest(requirement) if arguments.lowest else requirement)
