"""ONNX files that stay sparse."""
