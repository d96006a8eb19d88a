"""`Runtime`, `Network` and `Execution`, with a package for each part that they join.

A load passes through `loading` and `variants`. A run passes through `boundary`, `variants` and `running`.
`watching` looks on, `process` keeps them safe among threads, and `builder` makes a model in code.
"""
