"""The attention that is traced: few operators, and no copy of the cache for each query head.

Transformers repeats keys and values for grouped-query attention. Here the query heads of a group
are stacked along the length instead, so that the cache is read once, as it lies.
"""

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from netwright._private import transformers as private

_NAME = "netwright"


def use(model: PreTrainedModel, *, traced: bool) -> None:
    """Switch to the attention that is traced, or to the architecture's own plain one.

    An architecture that SDPA cannot serve adds something of its own, so it always keeps that.
    """
    AttentionInterface.register(_NAME, _grouped_attention)
    AttentionMaskInterface.register(_NAME, eager_mask)
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    if all(map(private.can_set_attention, parts)):
        is_standard = traced and all(map(private.supports_sdpa, parts))
        for part in parts:  # T5's stacks have configs of their own
            part.set_attn_implementation(_NAME if is_standard else "eager")


def _grouped_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    **_hints: object,
) -> tuple[Tensor, None]:
    """[batch, heads, new, width] over [batch, groups, all, width] -> [batch, new, heads, width]."""
    batch, heads, length, width = query.shape
    groups = key.shape[1]

    def stacked(tensor: Tensor) -> Tensor:
        if groups == heads:
            return tensor
        if tensor.shape[1] == 1:  # one mask for all heads
            return torch.cat([tensor.expand(-1, -1, length, -1)] * (heads // groups), 2)
        return tensor.reshape(tensor.shape[0], groups, -1, tensor.shape[3])

    scores = stacked(query) @ key.transpose(2, 3) * (width**-0.5 if scaling is None else scaling)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    for bias in position_bias, attention_mask:
        if bias is not None:
            scores = scores + stacked(bias)
    mixed = scores.softmax(-1) @ value
    return mixed.reshape(batch, heads, length, value.shape[3]).transpose(1, 2).contiguous(), None
