"""One module for each command. A function's docstring is its help."""

from nnjit.cli.commands import backends, bench, compile, inspect, profile, run, verify

COMMANDS = (
    run.run,
    bench.bench,
    inspect.inspect,
    profile.profile,
    verify.verify,
    compile.compile,
    compile.export,
    backends.backends,
)
