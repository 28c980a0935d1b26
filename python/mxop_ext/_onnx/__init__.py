"""Export to ONNX, through MXNet's own exporter. It imports onnx only on use."""
