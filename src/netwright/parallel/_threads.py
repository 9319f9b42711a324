"""The number of threads, on which the bits of a sum depend.

torchrun sets OMP_NUM_THREADS to 1 for several ranks unless it is set, and leaves a lone process
every core. A run in micro-batches must compute the same on both, so it takes that default always.
"""

import logging
import os

import torch

_is_settled = False


def keep_threads(count: int) -> None:
    """Compute on this many threads from now on."""
    global _is_settled
    _is_settled = True
    torch.set_num_threads(count)


def settle_threads() -> None:
    """Take one thread unless OMP_NUM_THREADS allows more. Only the first call counts."""
    if _is_settled:
        return
    count = torch.get_num_threads()
    if count > 1 and os.environ.get("OMP_NUM_THREADS", "1") == "1":
        logging.getLogger("netwright").info(
            "Computing on 1 thread, as under torchrun, so that the bits do not depend on the "
            "launcher. Set OMP_NUM_THREADS for more."
        )
        count = 1
    keep_threads(count)
