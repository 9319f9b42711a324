"""The number of threads, on which the bits of a sum depend.

torchrun gives each of several ranks one thread unless OMP_NUM_THREADS is set, and leaves a lone
process all of them. So that both compute the same, a run in micro-batches takes one thread unless
the user, or the checkpoint that it resumes, has said otherwise.
"""

import os

import torch

_at_import = torch.get_num_threads()
_is_chosen = "OMP_NUM_THREADS" in os.environ


def keep_threads(count: int) -> None:
    """Compute on this many threads from now on."""
    global _is_chosen
    _is_chosen = True
    if count != torch.get_num_threads():
        torch.set_num_threads(count)


def settle_threads() -> None:
    """Take one thread, unless another number was asked for."""
    if not _is_chosen and torch.get_num_threads() == _at_import:
        keep_threads(1)
