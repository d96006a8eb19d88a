"""Build a model in code, from ONNX's operators. It imports `onnx`, so only its users import it."""
