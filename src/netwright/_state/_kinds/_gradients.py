"""Every `.grad`, so that a run can stop within an accumulation."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from netwright._private.torch.dtensors import local_of, sharded_like
from netwright._private.torch.tensors import sparse_parts
from netwright._state import _dtensors, _tree
from netwright._state._inventory import Inventory
from netwright._state._kinds._kind import Kind, mean_of
from netwright._state._restart import Restart
from netwright._state._saved import GRADIENTS

_GRAD = ".grad"
_ROWS = ".grad.rows"  # of a sharded table: the sparse gradient of those that this rank holds


class Gradients(Kind):
    name = GRADIENTS

    def read(self, held: Inventory) -> dict[str, torch.Tensor]:
        found = {}
        for name, tensor in held.distinct.items():
            if (gradient := tensor.grad) is None:
                continue
            if _dtensors.is_dtensor(gradient) and local_of(gradient).is_sparse:
                found[name + _ROWS] = _with_global_rows(gradient)
            else:
                found[name + _GRAD] = gradient
        return found

    def merge(self, own: Any, ranks: Sequence[Any]) -> dict[str, torch.Tensor]:
        means = mean_of(ranks)
        for key in means:
            if key.endswith(_ROWS):
                first, *others = (each[key] for each in ranks if key in each)
                means[key] = sum(others, first).coalesce()
        return means

    def write(self, held: Inventory, saved: Mapping[str, torch.Tensor], restart: Restart) -> None:
        owners = (key.removesuffix(_ROWS).removesuffix(_GRAD) for key in saved)
        found = dict(zip((id(held.tensors.get(n)) for n in owners), saved.values(), strict=True))
        for tensor in held.distinct.values():
            if id(tensor) in restart.spared:
                continue
            if (gradient := found.get(id(tensor))) is None:
                if tensor.grad is not None and restart.saved.layout:  # version 1 had only some
                    tensor.grad = None
            elif gradient.is_sparse and _dtensors.is_dtensor(tensor):
                tensor.grad = _own_rows(gradient, tensor)
            elif not _fills(tensor.grad, gradient):
                dtype = getattr(tensor, "grad_dtype", tensor.dtype) or gradient.dtype
                gradient = _dtensors.split_as(tensor, gradient.detach())
                is_ready = (gradient.device, gradient.dtype) == (tensor.device, dtype)
                tensor.grad = gradient if is_ready else gradient.to(tensor.device, dtype)


def _fills(own: torch.Tensor | None, saved: torch.Tensor) -> bool:
    """Write into a gradient that exists, which may be a view of a bucket."""
    return own is not None and not _dtensors.is_dtensor(own) and _tree.fill_tensor(own, saved)


def _with_global_rows(gradient: Any) -> torch.Tensor:
    local = local_of(gradient)
    window = _dtensors.window_of(gradient.shape, gradient, gradient.placements)
    rows, values = sparse_parts(local)
    return _sparse(rows * window.step + window.offsets[0], values, gradient.shape, local)


def _own_rows(saved: torch.Tensor, table: Any) -> torch.Tensor:
    window = _dtensors.window_of(table.shape, table, table.placements)
    rows, values = sparse_parts(saved)
    shifted = rows[0] - window.offsets[0]
    places = shifted // window.step
    is_own = (shifted % window.step == 0) & (places >= 0) & (places < window.sizes[0])
    local = _sparse(places[None, is_own], values[is_own], window.sizes, saved)
    return sharded_like(local.to(table.device), table)


def _sparse(
    rows: torch.Tensor, values: torch.Tensor, shape: Any, like: torch.Tensor
) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        rows, values, shape, is_coalesced=like.is_coalesced(), check_invariants=False
    )
