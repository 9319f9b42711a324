"""Raw ids to rows."""

import torch
from torch import Tensor

from netwright._private.torch.compiler import is_recorded
from netwright.embedding._cpu._hash import hash_all, mixed


def hashed_rows(ids: Tensor, size: int, padding_idx: int | None = None) -> Tensor:
    """Return each id's row. The id `padding_idx` has that row to itself.

    >>> hashed_rows(torch.tensor([1, 2, -1]), 1000).tolist()
    [789, 922, 259]
    """
    if ids.is_floating_point():  # the lookup refuses them
        return ids
    ids = ids.long()
    rows: Tensor | None = None
    if not torch.jit.is_scripting():
        rows = _by_kernel(ids, size)
    if rows is None:
        rows = mixed(ids) % size
    if padding_idx is None:
        return rows
    skipped = padding_idx % size
    rows = rows.masked_fill(rows == skipped, (skipped + 1) % size)
    return rows.masked_fill(ids == padding_idx, skipped)


def _by_kernel(ids: Tensor, size: int) -> Tensor | None:
    if torch.compiler.is_compiling() or is_recorded() or type(ids) is not Tensor or not ids.is_cpu:
        return None
    ids = ids.contiguous()
    rows = torch.empty_like(ids)
    hash_all(ids.data_ptr(), rows.data_ptr(), ids.numel(), size)
    return rows
