"""A new process's work up to its first answer. A script, so that a peer does not pay for importing nnjit."""

import json
import pickle
import runpy
import sys
import time


def peak_memory() -> int:
    """In bytes. Linux's `ru_maxrss` would count the parent's memory from before the `exec`."""
    if sys.platform == "linux":
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    engines_file, name, path, threads, options, inputs = pickle.load(sys.stdin.buffer)
    engines = runpy.run_path(engines_file)
    start = time.perf_counter()
    engine = engines["ENGINES"][name](path, engines["Settings"](threads, options=options))
    call = engine.caller(inputs)
    loaded = time.perf_counter()
    call(inputs)
    print(json.dumps({"answered_at": time.time(), "load": loaded - start, "memory": peak_memory()}))


if __name__ == "__main__":
    main()
