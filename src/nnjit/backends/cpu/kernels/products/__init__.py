"""The matrix product: its loops, the instructions that it multiplies with, and the forms of its weights."""
