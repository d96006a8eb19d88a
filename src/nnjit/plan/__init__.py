"""From a graph to a plan, and what the backends that take part must offer.

`backend`, `compiler`, `memory` and `partition` are the protocols; `program` and `plan` the frozen results,
which `codec` stores. `planner` drives `placement`, `edges` and `assembly`. `lowering` and `views` serve the
compiling backends, and `arena` serves each run.
"""
