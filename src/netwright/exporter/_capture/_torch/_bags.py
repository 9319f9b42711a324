"""Trace `embedding_bag` as a Gather and a reduction, where torch would write a Loop over bags."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class LooplessBags(TorchFunctionMode):
    """While active, every call of `F.embedding_bag` is computed by whole-tensor operators."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return (_embedding_bag if func is F.embedding_bag else func)(*args, **(kwargs or {}))


def _embedding_bag(
    ids: Tensor,
    table: Tensor,
    *,
    offsets: Tensor | None,
    max_norm: float | None,
    norm_type: float,
    mode: str,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
    **_gradient_options: bool,
) -> Tensor:
    rows = F.embedding(ids, table, max_norm=max_norm, norm_type=norm_type)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.unsqueeze(-1)
    neutral = -torch.inf if mode == "max" else 0.0
    counted = torch.ones_like(ids, dtype=torch.int64)
    if padding_idx is not None:
        present = ids != padding_idx % table.shape[0]
        rows, counted = torch.where(present.unsqueeze(-1), rows, neutral), present.long()

    if offsets is None:
        bags, counts = rows.amax(1) if mode == "max" else rows.sum(1), counted.sum(1)
    else:
        bags, counts = _reduce_ragged(rows, counted, offsets.long(), mode, neutral)
        if include_last_offset:
            bags, counts = bags[:-1], counts[:-1]

    if mode == "mean":
        return bags / counts.clamp(min=1).unsqueeze(-1).to(bags.dtype)
    if mode == "max":
        return torch.where(counts.unsqueeze(-1) > 0, bags, 0.0)
    return bags


def _reduce_ragged(
    rows: Tensor, counted: Tensor, offsets: Tensor, mode: str, neutral: float
) -> tuple[Tensor, Tensor]:
    """Reduce [tokens, dim] to [bags, dim], and count each bag's tokens."""
    ends = torch.cat([offsets[1:], offsets.new_full((1,), rows.shape[0])])

    def sums(items: Tensor) -> Tensor:
        totals = torch.cat([items.new_zeros((1, *items.shape[1:])), items]).cumsum(0)
        return totals.index_select(0, ends) - totals.index_select(0, offsets)

    if mode != "max":
        # ONNX Runtime's ScatterElements takes ten times as long as running totals in float64.
        return sums(rows.double()).to(rows.dtype), sums(counted)
    starts = offsets.new_zeros(rows.shape[0] + 1).scatter_add(0, offsets, torch.ones_like(offsets))
    bag_of_token = starts.cumsum(0)[:-1] - 1
    bags = rows.new_full((offsets.shape[0], rows.shape[1]), neutral)
    places = bag_of_token.unsqueeze(-1).expand_as(rows)
    return bags.scatter_reduce(0, places, rows, "amax"), sums(counted)
