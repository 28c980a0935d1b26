"""Export to ONNX. Only `patch` is imported with the package: the rest needs onnx."""
