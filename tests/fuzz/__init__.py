"""A seeded mutation fuzzer: a damaged model must give an `nnjit.Error`, or run safely.

    python -m tests.fuzz --count 100000

A trial's number decides its model, its mutations and its inputs, so `--first N --count 1` repeats it.
"""
