"""Between ModelProto and onnx-ir: checks on loading, external data, and what onnx-ir lacks."""
