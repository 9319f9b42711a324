"""Finish the sum of dense gradients across ranks, a bucket of parameters at a time.

Each rank owns an equal chunk of a bucket. It receives that chunk of every rank's partial sums,
joins them in the tree's order, and sends the mean to all. Where each rank has one partial sum, that
is as many bytes as a ring all-reduce sends. A bucket so small that latency counts for more goes to
all ranks whole, in one exchange.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from netwright._private.torch.tensors import divide_each
from netwright.parallel._shares import rank, share, world_size
from netwright.parallel._tree import Gradients, TreeSum, nodes_within

BUCKET_BYTES = 8 * 2**20
SMALL_BYTES = 2**21

_Message = tuple[Callable[..., dist.Work | None], Tensor, int]

Chain = list[Gradients]
"""The terms of one node's sum, in the order in which they are to be added."""


@dataclass
class Bucket:
    """Where the gradients of some parameters of one dtype and device lie in a flat tensor."""

    dtype: torch.dtype
    device: torch.device
    length: int = 0
    places: dict[int, tuple[torch.Size, tuple[int, ...], int]] = field(default_factory=dict)

    def views(self, flat: Tensor) -> Gradients:
        return {key: flat.as_strided(*place) for key, place in self.places.items()}

    def empty(self) -> Tensor:
        padded = self.length + -self.length % world_size()
        return torch.empty(padded, dtype=self.dtype, device=self.device)

    def pack(self, chain: Chain) -> Tensor:
        """Sum a chain into a new flat tensor, and leave its terms as they are."""
        flat = self.empty()
        views = self.views(flat)
        for key, view in views.items():
            terms = [gradients[key] for gradients in chain if key in gradients]
            if len(terms) > 1 and not (terms[0].is_sparse or terms[1].is_sparse):
                torch.add(terms.pop(0), terms.pop(0), out=view)
            elif terms and not terms[0].is_sparse:
                view.copy_(terms.pop(0))
            else:
                view.fill_(-0.0)  # unlike 0.0, it changes no bit of what it is added to
            for term in terms:
                view.add_(term)
        return flat


def divide(parameters: Sequence[Tensor], keys: Iterable[int]) -> list[Bucket]:
    """Put parameters into buckets, last first, which is roughly the order of a backward pass."""
    buckets: list[Bucket] = []
    filling: dict[tuple[torch.dtype, torch.device], Bucket] = {}
    for key in sorted(keys, reverse=True):
        parameter = parameters[key]
        kind = parameter.dtype, parameter.device
        if kind not in filling or filling[kind].length * parameter.itemsize >= BUCKET_BYTES:
            filling[kind] = Bucket(*kind)
            buckets.append(filling[kind])
        bucket = filling[kind]
        like = torch.empty_strided(parameter.shape, parameter.stride(), device="meta")
        bucket.places[key] = parameter.shape, torch.empty_like(like).stride(), bucket.length
        bucket.length += parameter.numel()
    return buckets


def average(result: Tensor, sums: list[Tensor], size: int, group: dist.ProcessGroup | None) -> None:
    """Fill `result` with the mean over a step, from this rank's sums. It may be one of them."""
    me = rank()
    ranks = world_size()
    others = [other for other in range(ranks) if other != me]
    is_split = result.nbytes * (ranks - 1) > SMALL_BYTES
    chunks, *outgoing = (f.chunk(ranks) if is_split else [f] * ranks for f in [result, *sums])
    sends: list[_Message] = [(dist.isend, own[to], to) for to in others for own in outgoing]
    receipts: list[_Message] = []

    mine = nodes_within(size, share(size, me, ranks))
    parts = {node: own[me] for node, own in zip(mine, outgoing, strict=True)}
    for other in others:
        for node in nodes_within(size, share(size, other, ranks)):
            parts[node] = torch.empty_like(chunks[me])
            receipts.append((dist.irecv, parts[node], other))
    _exchange(receipts + sends, group)

    tree = TreeSum(size, Tensor.add_)
    for node, part in parts.items():
        tree.add(node, part)
    chunks[me].copy_(tree.total())
    divide_each([chunks[me]], size)

    if is_split:
        sends = [(dist.isend, chunks[me], other) for other in others]
        receipts = [(dist.irecv, chunks[other], other) for other in others]
        _exchange(receipts + sends, group)


def _exchange(messages: Sequence[_Message], group: dist.ProcessGroup | None) -> None:
    for request in dist.batch_isend_irecv([dist.P2POp(*message, group) for message in messages]):
        request.wait()
