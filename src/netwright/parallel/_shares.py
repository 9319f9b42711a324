"""Who the ranks are, and which micro-batches of a step each one takes."""

import torch.distributed as dist


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def share(size: int, rank: int, ranks: int) -> range:
    """Return the numbers of a rank's micro-batches in a step of `size`.

    They are consecutive, so that a rank can add most of them up alone. No rank has more than
    rank 0, and in a step shorter than the number of ranks the last ranks have none.

    >>> [share(5, rank, 3) for rank in range(3)]
    [range(0, 2), range(2, 4), range(4, 5)]
    """
    each, extra = divmod(size, ranks)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))
