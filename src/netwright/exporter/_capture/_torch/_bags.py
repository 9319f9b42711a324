"""Trace `embedding_bag` as a Gather and a reduction, where torch would write a Loop over bags.

A lookup also fails for a negative id, as it does in PyTorch. A bare Gather counts from the end.
"""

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
    rows = embedding(ids, table, padding_idx=padding_idx, **options)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.unsqueeze(-1)
    neutral = -torch.inf if mode == "max" else 0.0
    counted = torch.ones_like(ids, dtype=torch.int64)
    if padding_idx is not None:
        present = ids != padding_idx % table.shape[0]
        rows = torch.where(present.unsqueeze(-1), rows, neutral)
        counted = present.long()

    if offsets is None:
        bags = rows.amax(1) if mode == "max" else rows.sum(1)
        counts = counted.sum(1)
    else:
        bags, counts = _reduce_ragged(rows, counted, offsets.long(), mode, neutral)
        if include_last_offset:
            bags = bags[:-1]
            counts = counts[:-1]

    if mode == "mean":
        return bags / counts.clamp(min=1).unsqueeze(-1).to(bags.dtype)
    if mode == "max":
        return torch.where(counts.unsqueeze(-1) > 0, bags, 0.0)
    return bags


def _reduce_ragged(
    rows: Tensor, counted: Tensor, offsets: Tensor, mode: str, neutral: float
) -> tuple[Tensor, Tensor]:
    """Reduce [tokens, dim] to [bags, dim], and count each bag's tokens.

    ONNX Runtime scatters slowly, so each bag is first reduced in chunks of its own. Differences of
    running totals would be as fast, but one huge or infinite row would spoil every later bag.
    """
    tokens = rows.shape[0]
    bags = offsets.shape[0]
    ends = torch.cat([offsets[1:], offsets.new_full((1,), tokens)])
    chunks = torch.arange(tokens // _CHUNK + bags, device=rows.device)
    first_chunk = offsets // _CHUNK + torch.arange(bags, device=rows.device)
    starts = torch.zeros_like(chunks).scatter_add(0, first_chunk, torch.ones_like(offsets))
    bag = starts.cumsum(0) - 1
    first_token = (offsets - first_chunk * _CHUNK).index_select(0, bag) + chunks * _CHUNK
    token = first_token.unsqueeze(1) + torch.arange(_CHUNK, device=rows.device)
    token = torch.where(token < ends.index_select(0, bag).unsqueeze(1), token, tokens)
    padded = F.embedding(token, torch.cat([rows, rows.new_full((1, rows.shape[1]), neutral)]))
    parts = padded.amax(1) if mode == "max" else padded.sum(1)
    reduced = rows.new_full((bags, rows.shape[1]), neutral).scatter_reduce(
        0, bag.unsqueeze(1).expand_as(parts), parts, "amax" if mode == "max" else "sum"
    )
    totals = torch.cat([counted.new_zeros(1), counted]).cumsum(0)
    return reduced, totals.index_select(0, ends) - totals.index_select(0, offsets)
