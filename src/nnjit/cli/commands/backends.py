"""`nnjit backends`"""

from dataclasses import asdict

import nnjit
from nnjit.cli.output import AsJson, print_json, print_table, say


def backends(as_json: AsJson = False) -> None:
    """List the backends that work here, and why the others do not."""
    with nnjit.Runtime() as runtime:
        usable = {name: asdict(info) for name, info in runtime.backends.items()}
        unavailable = dict(runtime.unavailable)
    if as_json:
        print_json({"backends": usable, "unavailable": unavailable})
        return
    columns = ["device", "version", "origin"]
    print_table(["backend", *columns], ([name, *map(info.get, columns)] for name, info in usable.items()))
    for name, reason in unavailable.items():
        say(f"{name} is unavailable: {' '.join(reason.split())}")
