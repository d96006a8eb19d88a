"""Generators. Each emits "compute this region from these views"; drivers own the tasks and buffers."""
