"""Free or fix an input's axes through a whole net.

The net is run node by node at two sizes, which shows each tensor's shape at both. What is right
is decided from those shapes, the constants and the operators' meaning. The contents of made-up
inputs can only refute the result.

| Module | Job |
|---|---|
| `declare` | Which axes change, and the shapes that the net then declares |
| `free` | Frees one axis, with the inputs that must follow it |
| `trace` | Runs the net node by node, and finds a way to write each that works at both sizes |
| `rewrites`, `draft` | The ways to write a node that has the old size baked in; trying one |
| `rows` | Whether a node keeps the rows of a batch apart |
| `doubts` | The constants that may hold the old size, although the net runs |
| `statements` | What the user says that such constants are |
| `runner`, `sizes` | Run one node; what is known of a tensor at both sizes |
"""

from netwright.graph._shapes.declare import with_shape
from netwright.graph._shapes.free import UncheckedError, WrongResultError
from netwright.graph._shapes.statements import FIXED, Statements

__all__ = ["FIXED", "Statements", "UncheckedError", "WrongResultError", "with_shape"]
