"""Export of a detector as an ONNX model. See docs/onnx.md."""
