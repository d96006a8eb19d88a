"""Generates machine code for the CPU: one kernel for each step of a partition."""
