"""`Runtime`, `Network`, `Execution` and the builder's `Graph`, with a package for each part that they join.

A load passes through `loading` and `variants`. A run passes through `boundary`, `variants` and `running`.
`watching` looks on, and `process` keeps them safe among threads.
"""
