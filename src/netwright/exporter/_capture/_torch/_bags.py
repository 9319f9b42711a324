"""Trace `embedding_bag` as a Gather and a reduction, where torch would write a Loop over bags.

A lookup also fails for a negative id, as it does in PyTorch. A bare Gather counts from the end.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = 8


def embedding(ids: Tensor, table: Tensor, **options: Any) -> Tensor:
    return F.embedding(torch.where(ids < 0, table.shape[0], ids), table, **options)


def embedding_bag(
    ids: Tensor,
    table: Tensor,
    *,
    offsets: Tensor | None,
    mode: str,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
    **options: Any,
) -> Tensor:
    weights = per_sample_weights
    counted = torch.ones_like(ids, dtype=torch.int64)
    if padding_idx is not None:
        counted = (ids != padding_idx % table.shape[0]).long()
    if offsets is not None:
        token, bag = _chunks(offsets.long(), ids.shape[0])
        ids = _picked(ids, token)
        counted = _picked(counted, token)
        weights = None if weights is None else _picked(weights, token)

    rows = embedding(ids, table, **options)
    if weights is not None:
        rows = rows * weights.unsqueeze(2)
    neutral = -torch.inf if mode == "max" else 0.0
    if padding_idx is not None or offsets is not None:
        rows = torch.where(counted.unsqueeze(2) > 0, rows, neutral)
    bags = rows.amax(1) if mode == "max" else rows.sum(1)
    counts = counted.sum(1, keepdim=True)

    if offsets is not None:
        start = bags.new_full((offsets.shape[0], bags.shape[1]), neutral)
        how = "amax" if mode == "max" else "sum"
        bags = start.scatter_reduce(0, bag.expand_as(bags), bags, how)
        counts = counts.new_zeros(offsets.shape[0], 1).scatter_add(0, bag, counts)
        if include_last_offset:
            bags = bags[:-1]
            counts = counts[:-1]
    if mode == "mean":
        return bags / counts.clamp(min=1).to(bags.dtype)
    return torch.where(counts > 0, bags, 0.0) if mode == "max" else bags


def _chunks(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Cut each bag into chunks. Return their tokens, padded with `tokens`, and their bags.

    ONNX Runtime scatters slowly, so each chunk is reduced first. Differences of running totals
    would be as fast, but one huge or infinite row would spoil every later bag.
    """
    arange = partial(torch.arange, device=offsets.device)
    ends = torch.cat([offsets[1:], offsets.new_full((1,), tokens)])
    chunks = arange(tokens // _CHUNK + offsets.shape[0])
    first_chunk = offsets // _CHUNK + arange(offsets.shape[0])
    starts = torch.zeros_like(chunks).scatter_add(0, first_chunk, torch.ones_like(offsets))
    bag = starts.cumsum(0) - 1
    first_token = (offsets - first_chunk * _CHUNK).index_select(0, bag) + chunks * _CHUNK
    token = first_token.unsqueeze(1) + arange(_CHUNK)
    is_inside = token < ends.index_select(0, bag).unsqueeze(1)
    return torch.where(is_inside, token, tokens), bag.unsqueeze(1)


def _picked(values: Tensor, token: Tensor) -> Tensor:
    """Return the value of each token, and 0 for padding."""
    return F.pad(values, (0, 1)).index_select(0, token.flatten()).view_as(token)
