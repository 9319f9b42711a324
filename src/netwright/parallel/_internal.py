"""The private names that other packages may use."""

from netwright.parallel._accumulate import Accumulation
from netwright.parallel._group import Group
from netwright.parallel._rng import RngState
from netwright.parallel._rng import capture as capture_rng
from netwright.parallel._rng import reseed as reseed_rng
from netwright.parallel._rng import restore as restore_rng
from netwright.parallel._shares import rank, share, world_size
from netwright.parallel._step import Step
from netwright.parallel._threads import keep_threads, settle_threads

__all__ = [
    "Accumulation",
    "Group",
    "RngState",
    "Step",
    "capture_rng",
    "keep_threads",
    "rank",
    "reseed_rng",
    "restore_rng",
    "settle_threads",
    "share",
    "world_size",
]
