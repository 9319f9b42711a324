"""The private names that other packages may use."""

from netwright.checkpoint._advice import TORCH_LOADER
from netwright.checkpoint._check import Report, check
from netwright.checkpoint._group import Group
from netwright.checkpoint._probe import Probe
from netwright.checkpoint._rng import RngState
from netwright.checkpoint._rng import capture as capture_rng
from netwright.checkpoint._rng import restore as restore_rng
from netwright.checkpoint._run_state import GRADIENTS, RunState, Saved
from netwright.checkpoint._signals import Termination
from netwright.checkpoint._tree import is_stateful, substitute, walk

__all__ = [
    "GRADIENTS",
    "TORCH_LOADER",
    "Group",
    "Probe",
    "Report",
    "RngState",
    "RunState",
    "Saved",
    "Termination",
    "capture_rng",
    "check",
    "is_stateful",
    "restore_rng",
    "substitute",
    "walk",
]
