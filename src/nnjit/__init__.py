"""A neural-network inference runtime that compiles each model into machine code at load."""
