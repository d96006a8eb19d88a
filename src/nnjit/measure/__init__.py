"""Timing engines and comparing their answers. The command line and `benchmarks/` share this."""
