"""The generators. They write one C, which the macros of `cuda.h` or `opencl.h` turn into a dialect.

`nest`, `product`, `sliding` and `attention` each write a kind of kernel, and the other modules are their
parts. A condition is C text, and an empty one always holds: `text * is_needed` drops one that cannot fail.
"""
