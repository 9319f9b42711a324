"""Clip gradients by a norm that does not depend on how they are split or ordered.

Each element's power is truncated to an integer, in units of 2**-46 of the largest one's. Integers
add up to the same total in any order, on any device and any number of threads.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from netwright._private.torch.dtensors import local_of
from netwright._private.torch.tensors import multiply_each
from netwright.errors import ArgumentError
from netwright.parallel._model import is_sharded

_BITS = 46
_ROW = 2**16  # so many terms fit an int64
_BLOCK = {"cpu": _ROW}  # stays in the cache
_LARGE_BLOCK = 2**24  # makes few kernel launches

_Groups = tuple[dist.ProcessGroup, ...]


@torch.no_grad()
def clip_grad_norm_(
    params: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Like `torch.nn.utils.clip_grad_norm_`, for dense, sparse and sharded gradients together.

    Return the total norm, which has the same bits however the gradients are split. If some are
    DTensors, every rank makes the call.

    >>> table = nw.Embedding(100, 4, sparse=True)
    >>> table(torch.tensor([7, 7])).sum().backward()
    >>> nw.clip_grad_norm_(table.parameters(), max_norm=1.0)
    tensor(4.)
    """
    power = float(norm_type)
    if not power > 0:
        raise ArgumentError(f"norm_type is {norm_type!r}. Give a number above 0, or math.inf.")
    parts = _local_parts([params] if isinstance(params, Tensor) else params)
    tensors = [tensor for of_groups in parts.values() for tensor in of_groups]
    if not tensors:
        return torch.tensor(0.0)

    is_wide = any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors)
    norm = _norm(parts, power, tensors[0].device).to(torch.float64 if is_wide else torch.float32)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"The total norm of order {power} of the gradients is {norm.item()}, which is "
            "non-finite, so they cannot be clipped. Skip this step, or drop error_if_nonfinite."
        )
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    if not (scale.is_cpu and scale == 1):
        for device in {tensor.device for tensor in tensors}:
            multiply_each([t for t in tensors if t.device == device], scale.to(device))
    return norm


def _local_parts(parameters: Iterable[Tensor]) -> dict[_Groups, list[Tensor]]:
    """Return this rank's values, by the process groups over which they are split."""
    parts: dict[_Groups, list[Tensor]] = defaultdict(list)
    for parameter in parameters:
        gradient: Any = parameter.grad
        if gradient is None:
            continue
        groups: _Groups = ()
        if is_sharded(gradient):
            if any(placement.is_partial() for placement in gradient.placements):
                gradient = parameter.grad = gradient.redistribute(placements=parameter.placements)  # type: ignore[attr-defined]
            split = (dim for dim, p in enumerate(gradient.placements) if not p.is_replicate())
            groups = tuple(map(gradient.device_mesh.get_group, split))
            gradient = local_of(gradient)
        if gradient.is_sparse:
            gradient = gradient.copy_(gradient.coalesce()).values()
        parts[groups].append(gradient)
    return parts


def _norm(parts: dict[_Groups, list[Tensor]], power: float, device: torch.device) -> Tensor:
    zero = torch.zeros((), dtype=torch.float64, device=device)
    largest = zero
    blocks = {groups: [*_blocks(tensors, device)] for groups, tensors in parts.items()}
    for groups, own_blocks in blocks.items():
        peaks = [peak for block in own_blocks for peak in block.aminmax()]
        peak = torch.stack([zero, *peaks]).abs().max()
        for group in groups:  # an all-reduce might drop a NaN
            peaks = [torch.empty_like(peak) for _ in range(group.size())]
            dist.all_gather(peaks, peak, group)
            peak = torch.stack(peaks).max()
        largest = largest.maximum(peak)
    if power == torch.inf:
        return largest

    factor = 2 ** (_BITS / power) / largest
    digits = torch.zeros(2, dtype=torch.int64, device=device)
    for groups, own_blocks in blocks.items():
        sums = [_sum_powers(block, factor, power) for block in own_blocks]
        rows = torch.cat([digits[:0], *sums])
        own = torch.stack([(rows >> 32).sum(), (rows & 2**32 - 1).sum()])
        for group in groups:
            dist.all_reduce(own, group=group)
        digits += own
    high = digits[0] + (digits[1] >> 32)
    total = high.double() * 2.0**32 + (digits[1] & 2**32 - 1).double()
    return (total ** (1 / power) / factor).where(factor.isfinite() & (factor > 0), largest)


def _sum_powers(block: Tensor, factor: Tensor, power: float) -> Tensor:
    """Return the integer sum of each row of terms."""
    scaled = block.to(torch.float64, copy=True).mul_(factor)
    terms = (scaled.square_() if power == 2 else scaled.abs_().pow_(power)).long()
    if terms.numel() <= _ROW:
        return terms.sum(0, keepdim=True)
    whole = len(terms) // _ROW * _ROW
    return torch.cat([terms[:whole].view(-1, _ROW).sum(1), terms[whole:].sum(0, keepdim=True)])


def _blocks(tensors: list[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Yield all the values as real vectors, with large tensors cut up and small ones joined."""
    limit = _BLOCK.get(device.type, _LARGE_BLOCK)
    small: list[Tensor] = []
    count = 0
    for tensor in tensors:
        values = (tensor.abs() if tensor.is_complex() else tensor).to(device).flatten()
        if (length := values.numel()) >= limit // 2:
            yield from values.split(limit)
        elif length:
            small.append(values)
            count += length
        if count >= limit // 2:
            yield torch.cat(small)
            small = []
            count = 0
    if small:
        yield torch.cat(small)
