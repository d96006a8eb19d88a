"""nnjit against ONNX Runtime, LiteRT and OpenVINO. Run `python -m benchmarks --help` in a checkout."""
