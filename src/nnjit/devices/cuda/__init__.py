"""Compiling with NVRTC, and running through the CUDA driver."""
