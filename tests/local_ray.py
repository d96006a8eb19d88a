"""Runs a Python program that starts its own Ray, which then talks to nothing but this machine's loopback."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@contextmanager
def ray_program(*arguments):
    pytest.importorskip("ray")
    # Not pytest's folder: Ray puts sockets here, whose paths must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        # Without this file Ray asks the clouds' metadata servers where it runs, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": home,
            "USERPROFILE": home,
            "PYTHONPATH": str(ROOT),
            "RAY_TMPDIR": home,
            "RAY_ADDRESS": "local",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system, this binds Ray to loopback.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_OVERRIDE_RESOURCES": '{"CPU": 4}',
        }
        with open(Path(home, "log"), "w+") as log:
            process = subprocess.Popen(
                [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=log, text=True, env=environment
            )
            try:
                yield process
            finally:
                process.terminate()  # Ray's handler ends the processes that it started.
                process.wait()
                process.stdout.close()
                log.seek(0)
                print(log.read(), file=sys.stderr)
