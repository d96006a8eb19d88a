"""Compiling and running through an OpenCL driver."""
