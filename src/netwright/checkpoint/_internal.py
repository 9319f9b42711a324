"""The private names that other packages may use."""

from netwright.checkpoint._advice import TORCH_LOADER
from netwright.checkpoint._group import Group
from netwright.checkpoint._probe import Probe
from netwright.checkpoint._rng import RngState, capture, reseed, restore
from netwright.checkpoint._run_state import GRADIENTS, RunState, Saved
from netwright.checkpoint._signals import Termination

__all__ = [
    "GRADIENTS",
    "TORCH_LOADER",
    "Group",
    "Probe",
    "RngState",
    "RunState",
    "Saved",
    "Termination",
    "capture",
    "reseed",
    "restore",
]
