"""Which rank holds which row of a sharded table.

A hashed table is cut into blocks. Any other has its rows dealt to the ranks in turn, so that a hot
range of ids is spread too. Either way, the DTensor is the unsharded table.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from netwright._private.torch.dtensors import local_of, round_robin, strided_rows
from netwright.embedding._hashing import hashed_rows

_LEVELS = 1 << 16  # quantiles to choose from
_CHUNK = 1 << 16  # values that are drawn at a time


def empty_shards(like: Tensor, device: torch.device, *, in_blocks: bool) -> Tensor:
    """Return an uninitialised DTensor over all ranks."""
    from torch.distributed.tensor import DTensor, Shard

    ranks = dist.get_world_size()
    mesh = init_device_mesh(device.type, (ranks,))
    placements = [Shard(0) if in_blocks else round_robin(len(like), ranks)]
    layout: Any = {"shape": like.shape, "stride": (like.shape[1], 1)}
    rows = rows_held(
        DTensor.from_local(like.new_empty(0, device=device), mesh, placements, **layout)
    )
    local = like.new_empty((len(rows), like.shape[1]), device=device)
    return DTensor.from_local(local, mesh, placements, **layout)


def spread_like(local: Tensor, table: Any) -> Tensor:
    """Return values for each element or row of this rank's part, as a DTensor if the table is."""
    if local_of(table) is table:
        return local
    from torch.distributed.tensor import DTensor

    whole = torch.empty(table.shape[: local.dim()], device="meta")
    return DTensor.from_local(
        local, table.device_mesh, table.placements, shape=whole.shape, stride=whole.stride()
    )


def divisor_of(table: Tensor) -> int:
    """Return `d` if rank `row // d` holds each row, and `-d` if rank `row % d` does."""
    rows = strided_rows(table)
    return -(-len(table) // dist.get_world_size()) if rows is None else -rows.step


def rows_held(table: Tensor) -> range:
    if local_of(table) is table:
        return range(len(table))
    if (rows := strided_rows(table)) is not None:
        return rows
    return range(len(table))[dist.get_rank() * divisor_of(table) :][: divisor_of(table)]


@torch.no_grad()
def draw_normal(table: Tensor, padding_idx: int | None) -> None:
    """Fill a table with standard normal values that depend on rank 0's RNG and their place."""
    local = local_of(table)
    rows = rows_held(table)
    seed = torch.randint(1 << 62, (), device="cpu").to(local.device)
    if local is not table:
        dist.broadcast(seed, 0)
    width = table.shape[1]
    columns = torch.arange(width, device=local.device) + seed
    shares = (torch.arange(_LEVELS, dtype=torch.float32, device=local.device) + 0.5) / _LEVELS
    quantiles = torch.special.ndtri(shares)
    done = 0
    for chunk in local.split(1 + _CHUNK // width):
        own = rows.start + rows.step * torch.arange(done, done + len(chunk), device=local.device)
        chunk.copy_(quantiles.take(hashed_rows(own[:, None] * width + columns, _LEVELS)))
        done += len(chunk)
    if padding_idx is not None and padding_idx % len(table) in rows:
        local[rows.index(padding_idx % len(table))] = 0
