"""One module for each command. A function's docstring is its help."""

from nnjit.cli.commands import backends, bench, compile, generate, inspect, profile, run, verify

COMMANDS = (
    run.run,
    generate.generate,
    bench.bench,
    inspect.inspect,
    profile.profile,
    verify.verify,
    compile.compile,
    compile.export,
    backends.backends,
)
