"""`Runtime`, `Network` and `Execution`, and the parts that they join."""
