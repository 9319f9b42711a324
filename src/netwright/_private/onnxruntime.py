"""The private names of ONNX Runtime."""

from typing import Any

NAMES = ["onnxruntime:InferenceSession._model_bytes"]


def drop_source(session: Any) -> None:
    """Free a session's second copy of the weights, which it keeps only to load again."""
    session._model_bytes = None
