"""Split a collection's tables over the ranks."""

import functools
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from netwright._private.torch.dtensors import local_of
from netwright._private.torch.fsdp import hide_from_fsdp
from netwright.embedding._collection import EmbeddingBagCollection
from netwright.embedding._cpu._buffers import prefer_huge_pages
from netwright.embedding._layers import EmbeddingBag
from netwright.embedding._placement import divisor_of, draw_normal, empty_shards, rows_held
from netwright.errors import ArgumentError


def shard(tables: EmbeddingBagCollection) -> EmbeddingBagCollection:
    """Split the rows of every table over the default process group, in place, and return `tables`.

    Each weight becomes a DTensor with rank 0's values. Tables on the meta device are made only
    where they live, with standard normal values that do not depend on the number of ranks. Without
    a process group, that is all that happens. Make the optimizer afterwards.

    From then on every rank makes each call and each backward pass, with a batch of its own, and
    gradients are averaged over the ranks.

    >>> with torch.device("meta"):
    ...     tables = nw.EmbeddingBagCollection({"user": (1000, 16)}, sparse=True, hashed=["user"])
    >>> nw.embedding.shard(tables)({"user": torch.tensor([[-(2**63)], [7]])}).shape
    torch.Size([2, 16])
    """
    if not isinstance(tables, EmbeddingBagCollection):
        raise ArgumentError(
            f"shard got a {type(tables).__name__}. Give it an nw.EmbeddingBagCollection."
        )
    bags: dict[str, Any] = dict(tables.items())
    if dist.is_initialized():
        _check_alike(
            {name: (bag, bag.weight.dtype, bag.weight.is_meta) for name, bag in bags.items()}
        )
        tables._check_shardable()
    made: dict[Tensor, nn.Parameter] = {}
    for bag in bags.values():
        old = bag.weight
        if local_of(old) is old and (old.is_meta or dist.is_initialized()):
            if old not in made:
                made[old] = nn.Parameter(_placed(bag), old.requires_grad)
            bag.weight = made[old]
    for old in made:
        old.__class__ = _Replaced
    if dist.is_initialized():
        tables._divisors = {name: divisor_of(bag.weight) for name, bag in bags.items()}
        hide_from_fsdp(tables)
        _hide_from_ddp()
        _guard_optimizers()
    return tables


def _check_alike(description: object) -> None:
    descriptions = [None] * dist.get_world_size()
    dist.all_gather_object(descriptions, repr(description))
    for rank, other in enumerate(descriptions):
        if other != descriptions[0]:
            raise ArgumentError(
                f"shard got {descriptions[0]} on rank 0, and {other} on rank {rank}. Build the "
                "same tables on every rank."
            )


@torch.no_grad()
def _placed(bag: EmbeddingBag) -> Tensor:
    old = bag.weight.detach()
    is_nccl = dist.is_initialized() and "nccl" in dist.get_backend()
    device = torch.device("cuda" if is_nccl else "cpu") if old.is_meta else old.device
    if dist.is_initialized():
        new = empty_shards(old, device, in_blocks=bag.hashed)
    else:
        new = torch.empty_like(old, device=device)
    prefer_huge_pages(local_of(new))
    if old.is_meta:
        draw_normal(new, bag.padding_idx)
    else:
        old = old.contiguous()
        dist.broadcast(old, 0)
        rows = rows_held(new)
        local_of(new).copy_(old[rows.start : rows.stop : rows.step])
    return new


class _Replaced(nn.Parameter):
    """An optimizer that still holds the old weight would train nothing, and say nothing."""

    def _refuse(self, *_: object) -> NoReturn:
        raise ArgumentError(
            "This parameter was a table's weight until nw.embedding.shard replaced it. Make the "
            "optimizer after shard, and tie no layer outside the collection to its tables."
        )

    grad = property(_refuse, _refuse)


@functools.cache
def _guard_optimizers() -> None:
    """PyTorch's momentum buffer would be a sparse DTensor, which it cannot add to or save."""

    def check(optimizer: Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            gradients = (table.grad for table in group["params"] if group.get("momentum"))
            if any(local_of(each) is not each and each.is_sparse for each in gradients):
                raise ArgumentError(
                    f"{type(optimizer).__name__} with momentum cannot update a sharded table with "
                    "sparse=True. Use SparseAdam from nw.embedding, or momentum=0, or make the "
                    "tables with sparse=False."
                )

    register_optimizer_step_pre_hook(check)


@functools.cache
def _hide_from_ddp() -> None:
    """Let DDP wrap a whole model, and leave the sharded tables in it alone."""

    def ignore(parent: nn.Module, _: str, model: nn.Module | None) -> None:
        if isinstance(parent, DistributedDataParallel) and model is not None:
            for path, module in model.named_modules(remove_duplicate=False):
                if isinstance(module, EmbeddingBagCollection) and module._divisors:
                    names = dict(module.named_parameters(path, remove_duplicate=False))
                    parent.parameters_to_ignore.update(names)

    register_module_module_registration_hook(ignore)
