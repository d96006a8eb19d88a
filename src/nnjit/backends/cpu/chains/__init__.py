"""Products and windows: which stages compute them, and how those are chained, tiled and shared out.

`layers` sees a node as work on pictures. `links` gives it stages, with the help of `methods`, `storage` and
`endings`. `sequences` cuts links into chains, `tiling` cuts those into tasks by `cost`, and `driver` emits
a task.
"""
