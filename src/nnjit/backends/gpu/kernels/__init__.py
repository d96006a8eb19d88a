"""The generators. They write one C, which the macros of `cuda.h` or `opencl.h` turn into a dialect."""
