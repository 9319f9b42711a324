"""Warn of the usage errors that keep a run from resuming exactly, and that cost little to see.

Each warning comes once, on rank 0. Where an entry of the user's own class might cover what seems
to be missing, nothing is said: `netwright check` decides those cases.
"""

import gc
import warnings
import weakref
from collections.abc import Iterator
from types import FunctionType, ModuleType

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import dataloader

from netwright._state import _optimizers, _tree
from netwright._state._entries import Holdings
from netwright._state._run_state import RunState

TorchIterator = dataloader._BaseDataLoaderIter
TORCH_LOADER = (
    "Training batches come from a torch DataLoader, so a run that resumes within an epoch repeats "
    "or skips samples. Build it as nw.DataLoader, with the same arguments"
)
_ATTRIBUTES_SEARCHED = 10_000
_KNOWN = "torch", "netwright", "accelerate"  # whose classes hide no scheduler from `_reachable`


class Advisor:
    """Looks at a run as it begins, and at its first two steps."""

    def __init__(self, state: RunState, rank: int) -> None:
        parts = (part for entry in state.entries.values() for part in entry.start.values())
        has_loader = any(isinstance(part, torch.utils.data.DataLoader) for part in parts)
        self._state, self._steps = state, 2 if rank or has_loader else 0
        self._yielded: list[tuple[weakref.ref[TorchIterator], int]] = []
        self.omissions = [] if rank else [*_omissions(state.holdings())]
        for message in self.omissions:
            warnings.warn(message, stacklevel=3)

    def step(self) -> None:
        self._steps += 1
        if self._steps == 1:
            iterators = unsaved_iterators(self._state)
            self._yielded = [(weakref.ref(it), it._num_yielded) for it in iterators]
        elif self._steps == 2 and any(
            (iterator := ref()) is not None and iterator._num_yielded > count
            for ref, count in self._yielded
        ):
            warnings.warn(f"{TORCH_LOADER}, and put it in state.", stacklevel=3)


def unsaved_iterators(state: RunState) -> list[TorchIterator]:
    """Return the live iterators of torch's own DataLoader whose position no entry stores."""
    kinds = dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter
    iterators = [
        found
        for found in gc.get_referrers(*kinds)
        if type(found) in kinds
        and not type(getattr(found, "_dataset", None)).__module__.startswith("netwright.")
        and hasattr(found, "_num_yielded")
    ]
    reached = _reachable(_custom_entries(state.holdings())) if iterators else {}

    def is_saved(iterator: TorchIterator) -> bool:
        order = iterator._index_sampler
        sources = order, getattr(order, "sampler", None), iterator._dataset
        has_state = any(id(source) in reached and _tree.is_stateful(source) for source in sources)
        return has_state and not iterator._num_workers  # workers read ahead of the saved position

    return [iterator for iterator in iterators if not is_saved(iterator)]


def _custom_entries(held: Holdings) -> list[_tree.Stateful]:
    """Return the objects whose state dicts may hold anything, unlike a plain module's."""

    def is_custom(part: object) -> bool:
        if not isinstance(part, nn.Module):
            return not isinstance(part, Optimizer)
        methods = type(part).state_dict, type(part).get_extra_state
        return not all(method.__module__.startswith("torch.") for method in methods)

    parts = (part for parts in held.parts.values() for part in parts.values())
    return [part for part in parts if _tree.is_stateful(part) and is_custom(part)]


def _omissions(held: Holdings) -> Iterator[str]:
    if not held.optimizers:
        return
    parts = [part for parts in held.parts.values() for part in parts.values()]
    others = _custom_entries(held)
    # A module's state_dict may wait for the other ranks.
    states = (other.state_dict() for other in others if not isinstance(other, nn.Module))
    stored = [value for state in states for _, value in _tree.walk(state)]
    reached = _reachable(others)
    tensors = [t for t in (*parts, *stored, *reached.values()) if isinstance(t, torch.Tensor)]
    tensors += [p for module in held.modules.values() for p in module.parameters(recurse=False)]
    owned = set(map(_memory, tensors))
    for name, optimizer in held.optimizers.items():
        parameters = _optimizers.parameters_of(optimizer)
        if lost := [p for p in parameters if p.requires_grad and _memory(p) not in owned]:
            yield (
                f"state[{name!r}] updates parameters that no entry of state holds ({len(lost)} of "
                f"{len(parameters)}, the first of shape {list(lost[0].shape)}), so a resumed run "
                "starts them afresh. Add their module, or the parameters themselves, to state."
            )
    is_stored = any(isinstance(value, dict) and "last_epoch" in value for value in stored)
    is_opaque = any(type(other).__module__.partition(".")[0] not in _KNOWN for other in others)
    if is_stored and is_opaque:
        return
    for scheduler in _schedulers([*held.optimizers.values(), *filter(_optimizers.inner, parts)]):
        if id(scheduler) not in reached:
            yield (
                f"The scheduler ({type(scheduler).__name__}) of an optimizer in state is not in "
                "state itself, so a resumed run starts its schedule afresh. Add it to state."
            )
            return


def _memory(tensor: torch.Tensor) -> int:
    """Return what a parameter has in common with its entry in a state dict."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return (is_plain and tensor.untyped_storage().data_ptr()) or id(tensor)


def _schedulers(optimizers: list[object]) -> list[LRScheduler]:
    """Find the schedulers of some optimizers, which do not refer to them."""
    referrers = gc.get_referrers(*optimizers)
    attributes = [r for r in referrers if type(r) is dict and "last_epoch" in r]
    referrers += gc.get_referrers(*attributes) if attributes else []
    return [referrer for referrer in referrers if issubclass(type(referrer), LRScheduler)]


def _reachable(roots: list[_tree.Stateful]) -> dict[int, object]:
    """Return the objects that some entries refer to, nearest first, and only so many."""
    found: dict[int, object] = {id(root): root for root in roots}
    queue: list[object] = [*roots]
    for value in queue:
        if isinstance(value, type | ModuleType | FunctionType | torch.utils.data.DataLoader):
            continue
        for referent in gc.get_referents(value)[:_ATTRIBUTES_SEARCHED]:
            if gc.is_tracked(referent) and id(referent) not in found:
                found[id(referent)] = referent
                queue += [referent] if len(queue) < _ATTRIBUTES_SEARCHED else []
    return found
