"""The private names that other packages may use."""

from netwright._state import _finite as finite
from netwright._state import _tree as tree
from netwright._state._digest import digest
from netwright._state._dtensors import is_dtensor
from netwright._state._entries import checked, state_dict
from netwright._state._inventory import Inventory
from netwright._state._objects import _optimizers as optimizers
from netwright._state._run_state import RunState
from netwright._state._saved import ATTRIBUTES, GRADIENTS, Saved

__all__ = [
    "ATTRIBUTES",
    "GRADIENTS",
    "Inventory",
    "RunState",
    "Saved",
    "checked",
    "digest",
    "finite",
    "is_dtensor",
    "optimizers",
    "state_dict",
    "tree",
]
