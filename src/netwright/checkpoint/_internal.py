"""The private names that other packages may use."""

from netwright._state._internal import GRADIENTS, RunState, Saved
from netwright._state._tree import is_stateful, substitute, walk
from netwright.check._probe import Probe
from netwright.checkpoint._lifecycle import TEN_MINUTES, Lifecycle
from netwright.checkpoint._observer import observer_of
from netwright.checkpoint._omissions import TORCH_LOADER
from netwright.checkpoint._signals import Termination
from netwright.parallel._internal import Group
from netwright.parallel._rng import RngState
from netwright.parallel._rng import capture as capture_rng
from netwright.parallel._rng import restore as restore_rng

__all__ = [
    "GRADIENTS",
    "TEN_MINUTES",
    "TORCH_LOADER",
    "Group",
    "Lifecycle",
    "Probe",
    "RngState",
    "RunState",
    "Saved",
    "Termination",
    "capture_rng",
    "is_stateful",
    "observer_of",
    "restore_rng",
    "substitute",
    "walk",
]
