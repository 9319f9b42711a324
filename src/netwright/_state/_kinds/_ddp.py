"""What DistributedDataParallel remembers: its buckets, and whether to broadcast buffers next.

After its first backward pass, DDP regroups the gradients in the order in which they came. On more
than two ranks the rounding of a sum depends on its place in a bucket, so a resumed run must have
the same buckets from its first step on.
"""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from netwright._private.torch.ddp import (
    bucket_order,
    queue_all_buckets,
    reduced_parameters,
    settle_buckets,
)
from netwright._state._entries import RESERVED
from netwright._state._inventory import Inventory
from netwright._state._kinds._kind import Kind
from netwright._state._restart import Restart


class Ddp(Kind):
    name = f"{RESERVED}.ddp"

    def __init__(self, held: Inventory) -> None:
        self._orders: dict[str, list[int]] = {}
        for ddp in filter(_regroups, held.ddp.values()):
            # It would take a rehearsed pass for its one graph, so it gets fixed buckets instead.
            if ddp.static_graph and not settle_buckets(ddp):
                queue_all_buckets(ddp)
                settle_buckets(ddp)

    def read(self, held: Inventory) -> dict[str, object]:
        found: dict[str, object] = {}
        for name, ddp in held.ddp.items():
            if name not in self._orders and _regroups(ddp) and settle_buckets(ddp):
                self._orders[name] = [] if ddp.static_graph else bucket_order(ddp)
            order = self._orders.get(name, [])
            found[name] = {"broadcasts": ddp.require_forward_param_sync, "order": order}
        return found

    def prepare(self, held: Inventory, saved: Any, restart: Restart) -> None:
        for name, ddp in held.ddp.items():
            order = saved.get(name, {}).get("order")
            if not order or restart.is_resized or settle_buckets(ddp):
                continue
            if len(parameters := reduced_parameters(ddp)) == len(order):
                _rehearse(ddp, [parameters[number] for number in order])
                self._orders[name] = order

    def write(self, held: Inventory, saved: Any, restart: Restart) -> None:
        for name, ddp in held.ddp.items():
            if name in saved:
                ddp.require_forward_param_sync = saved[name]["broadcasts"]


def _regroups(ddp: DistributedDataParallel) -> bool:
    is_rebuilt = ddp.static_graph or not ddp.find_unused_parameters
    return is_rebuilt and hasattr(ddp, "reducer") and ddp.process_group.size() > 2


def _rehearse(ddp: DistributedDataParallel, parameters: list[tuple[torch.Tensor, bool]]) -> None:
    """Run a backward pass in which zero gradients come in this order."""
    before = [parameter.grad for parameter, _ in parameters]
    with torch.enable_grad():
        # Autograd takes the latest operation first.
        ends = [_no_rows(p) if is_sparse else p.sum() for p, is_sparse in reversed(parameters)]
    ddp.reducer.prepare_for_backward([])
    torch.autograd.backward(ends, [*map(torch.zeros_like, ends)])
    for (parameter, _), gradient in zip(parameters, before, strict=True):
        parameter.grad = gradient
    settle_buckets(ddp)


def _no_rows(table: torch.Tensor) -> torch.Tensor:
    return torch.embedding(table, table.new_zeros(0, dtype=torch.int64), sparse=True)
