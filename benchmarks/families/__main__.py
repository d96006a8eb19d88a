"""Export one model: `python -m benchmarks.families NAME PATH`."""

import sys
import warnings

from benchmarks.families import MODELS

if __name__ == "__main__":
    name, path = sys.argv[1:]
    warnings.simplefilter("ignore")
    MODELS[name].export(path)
