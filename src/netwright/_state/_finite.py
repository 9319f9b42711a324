"""Tell whether a checkpoint's weights are finite, from the copy that is being written.

Weights are the parameters of modules and optimizers. Buffers, gradients and scores may hold
infinities by design, and so may a small parameter that has one from the start, such as a mask.
"""

import math
from collections.abc import Collection
from typing import Literal

import numpy as np
import torch
from torch import nn

from netwright._state._entries import Holdings
from netwright.archive._internal import Block, Snapshot

# For each dtype, the integers of its size and the bits of its infinity. Above those lie the NaNs.
_INFINITY: dict[str, tuple[type[np.unsignedinteger], int]] = {
    "F16": (np.uint16, 0x7C00),
    "BF16": (np.uint16, 0x7F80),
    "F32": (np.uint32, 0x7F80_0000),
    "C64": (np.uint32, 0x7F80_0000),
    "F64": (np.uint64, 0x7FF0 << 48),
}
_LARGEST_MASK = 1 << 20
_SCANNED = 1 << 16  # values at a time

Weights = dict[str, bool]  # the names of entries, and whether each may hold an infinity


def addresses(held: Holdings) -> set[tuple[torch.device, int]]:
    """Return where this rank's weights are."""
    groups = (group for optimizer in held.optimizers.values() for group in optimizer.param_groups)
    weights = [parameter for group in groups for parameter in group["params"]]
    weights += (t for t in held.tensors.values() if isinstance(t, nn.Parameter))
    local = (getattr(t, "_local_tensor", t) for t in weights if not nn.parameter.is_lazy(t))
    return {(t.device, t.data_ptr()) for t in local if t.layout is torch.strided}


def weights_in(
    snapshot: Snapshot, known: Collection[tuple[torch.device, int]], masks: Collection[str]
) -> Weights:
    """Return a snapshot's weights. In a state with no parameters, any array may be one."""
    found = {}
    for owner, number in snapshot.owners:
        name = snapshot.blocks[number].name
        if not known:
            found[name] = True
        elif isinstance(owner, torch.Tensor) and (owner.device, owner.data_ptr()) in known:
            found[name] = name in masks
    return found


def masks_in(snapshot: Snapshot, weights: Weights) -> set[str]:
    small = (b for b in snapshot.blocks if b.name in weights and b.size <= _LARGEST_MASK)
    return {block.name for block in small if _worst(block) == "infinity"}


def first_non_finite(snapshot: Snapshot, weights: Weights) -> str | None:
    """Return the name of a weight that holds a NaN, or an infinity that it should not."""
    for block in snapshot.blocks:
        worst = _worst(block) if block.name in weights else None
        if worst == "NaN" or (worst == "infinity" and not weights[block.name]):
            return block.name
    return None


def _worst(block: Block) -> Literal["NaN", "infinity"] | None:
    if block.code not in _INFINITY or not math.prod(block.shape):
        return None
    (kind, infinity), largest = _INFINITY[block.code], 0
    unsigned = kind(np.iinfo(kind).max >> 1)
    for chunk in block.chunks():
        bits = np.frombuffer(chunk, kind)
        for start in range(0, len(bits), _SCANNED):
            largest = max(largest, int((bits[start : start + _SCANNED] & unsigned).max()))
    return "NaN" if largest > infinity else "infinity" if largest == infinity else None
