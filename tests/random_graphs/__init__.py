"""Random valid models, judged by the runtime that their format comes from.

    python -m tests.random_graphs --seconds 600 --first 1000

A graph grows piece by piece (`growing`). The peer runs each new node at once, for several sets of inputs, so
shapes and ranges are known without shape rules, and a piece that the peer refuses is taken back. nnjit then
runs the whole model (`judging`), and a fault is cut down to a few nodes (`shrinking`).

Those modules know no format. A format is a subclass of `Format` with its pieces, listed in `formats`.
"""
