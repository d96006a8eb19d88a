"""The kernels that chains run band by band: MatMul, convolutions and pools, as work on pictures."""
