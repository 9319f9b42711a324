"""Buffers that a forward pass changes, brought to the same values on any number of ranks.

Every micro-batch starts from the buffers as the step found them. A norm layer's running statistics
are moving averages, so what each micro-batch did to them can be replayed in order afterwards. A
spectral norm makes one power iteration in each step. For any other buffer the outcome would depend
on which micro-batches a rank had, so a change to one is reported.
"""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from netwright._private.torch.modules import NormLayer, persistent_buffers, power_iteration_buffers
from netwright._private.torch.tensors import copy_each
from netwright.parallel._channel import Channel
from netwright.parallel._shares import share, world_size

_STATISTICS = "running_mean", "running_var", "num_batches_tracked"
_INSTANCE = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d


class Buffers:
    """Watches a model's persistent buffers through one step."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._norms: list[NormLayer] = []
        vectors: list[Tensor] = []
        self._constants: dict[str, tuple[nn.Module, str, Tensor]] = {}
        for path, module in modules.items():
            if not (names := persistent_buffers(module)):
                continue
            known = power_iteration_buffers(module)
            vectors += [getattr(module, name) for name in known if name in names]
            if isinstance(module, NormLayer) and set(names).issuperset(_STATISTICS):
                self._norms.append(module)
                known += _STATISTICS
            for name in names:
                if name not in known:
                    copy = getattr(module, name).detach().clone()
                    self._constants[f"{path}.{name}".lstrip(".")] = module, name, copy

        self._moving = [getattr(norm, name) for name in _STATISTICS for norm in self._norms]
        self._moving += vectors
        self._start = [buffer.clone() for buffer in self._moving]
        self._outcomes: list[Tensor] = []

    def note_outcome(self) -> None:
        """Keep what a micro-batch did to the buffers, and undo it."""
        if self._moving:
            self._outcomes.append(_flat(self._moving))
            copy_each(self._moving, self._start)

    def changed_constants(self) -> list[str]:
        return [
            path
            for path, (module, name, copy) in self._constants.items()
            if not _is_same(getattr(module, name), copy)
        ]

    def settle(self, size: int, channel: Channel) -> None:
        """Apply the outcomes of all ranks' micro-batches in order."""
        if not self._moving:
            return
        start = _flat(self._start)
        changes = _gathered(self._outcomes, start, size, channel) - start
        total = changes[0].clone()
        if self._norms:
            replayed = self._replay(start, changes)
            total[: len(replayed)] = replayed
        parts = (start + total).split([buffer.numel() for buffer in self._moving])
        copy_each(self._moving, [p.view_as(b) for p, b in zip(parts, self._moving, strict=True)])

    def _replay(self, start: Tensor, changes: Tensor) -> Tensor:
        """Return the whole change of the means, the variances and the counts."""
        count = len(self._norms)
        widths = torch.tensor([len(buffer) for buffer in self._start[: 2 * count]])
        layer = (torch.arange(2 * count) % count).repeat_interleave(widths).to(start.device)
        columns = slice(len(layer), len(layer) + count)
        calls = changes[:, columns]
        seen = start[columns]

        # Instance norm counts no calls: it is taken to have had one.
        kept = start.new_tensor([1 - (norm.momentum or 0) for norm in self._norms])
        is_counted = start.new_tensor([not isinstance(n, _INSTANCE) for n in self._norms]).bool()
        decays = kept ** calls.where(is_counted, 1)
        # Without momentum, the statistics are means over all calls.
        is_mean = start.new_tensor([n.momentum is None for n in self._norms], dtype=torch.bool)
        shares = (seen + calls) / (seen + calls.sum(0)).clamp(min=1)
        weights = shares.where(is_mean & is_counted, 1)

        total = start.new_zeros(len(layer))
        terms = changes[:, : len(layer)] * weights[:, layer]
        for decay, term in zip(decays[:, layer], terms, strict=True):
            total.mul_(decay).add_(term)
        return torch.cat([total, calls.sum(0)])


def _flat(buffers: list[Tensor]) -> Tensor:
    """Join them as float64, which holds every value and every count exactly."""
    wide = buffers[0].new_empty(0, dtype=torch.float64)
    return torch.cat([wide, *(buffer.flatten() for buffer in buffers)])


def _gathered(outcomes: list[Tensor], like: Tensor, size: int, channel: Channel) -> Tensor:
    """Return a row for each micro-batch of the step."""
    ranks = world_size()
    counts = [len(share(size, rank, ranks)) for rank in range(ranks)]
    own = torch.stack(outcomes + [like] * (counts[0] - len(outcomes)))
    if ranks == 1:
        return own
    of_ranks = [torch.empty_like(own) for _ in counts]
    dist.all_gather(of_ranks, own, channel.handle(own.device))
    return torch.cat([rows[:count] for rows, count in zip(of_ranks, counts, strict=True)])


def _is_same(now: Tensor | None, before: Tensor) -> bool:
    if now is None or now.shape != before.shape:
        return False
    if now.layout is not torch.strided:
        return _is_same(now.to_sparse().coalesce().values(), before.to_sparse().coalesce().values())
    return torch.equal(now, before) or bool(now.isclose(before, 0, 0, equal_nan=True).all())
