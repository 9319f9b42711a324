"""Free or fix an input's axes through a whole net.

| Module | Job |
|---|---|
| `declare` | Which axes change, and the shapes that the net then declares |
| `free` | Frees one axis, and checks the result against the old net by running both |
| `trace` | Runs the net node by node at two sizes, to find where the old size is baked in |
| `rules` | The rewrites to try on such a node |
| `baked` | Signs that a node which runs at another length still holds the old one |
| `runner`, `sizes` | Run one node; what is known of a tensor at both sizes |
"""

from netwright.graph._shapes.declare import Dims, with_shape
from netwright.graph._shapes.free import MergeError, UncheckedError

__all__ = ["Dims", "MergeError", "UncheckedError", "with_shape"]
