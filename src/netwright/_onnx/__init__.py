"""Plumbing on onnx-ir that knows nothing of `Net`."""
