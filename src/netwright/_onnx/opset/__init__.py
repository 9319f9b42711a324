"""Move a model to another version of ONNX's standard operators, by what each operator means.

| Module | Job |
|---|---|
| `conversion` | Finds the nodes that must change, in every branch and function, and replaces them |
| `call` | Writes a node's arguments, by name, in the form that the other opset has |
| `changes` | A rule for each operator whose meaning changed |
"""

from netwright._onnx.opset.conversion import converted

__all__ = ["converted"]
