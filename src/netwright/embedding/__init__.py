"""Embedding layers whose gradient has one definition, and optimizers for their sparse gradients.

A row's contributions, in token order, are summed from zero in blocks of 256, and the blocks' sums
are added in order. All of that is in float32 (float64 for float64), without fused multiply-add,
and is cast once. Every strategy and thread count computes exactly this.
"""

from netwright.embedding._collection import EmbeddingBagCollection
from netwright.embedding._layers import Embedding, EmbeddingBag, swap
from netwright.embedding._optimizers import SparseAdagrad, SparseAdam
from netwright.embedding._shard import shard
from netwright.parallel import clip_grad_norm_

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "SparseAdagrad",
    "SparseAdam",
    "clip_grad_norm_",
    "shard",
    "swap",
]
