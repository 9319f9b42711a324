"""Give the entries their saved state, and keep those of the script's settings that are to win."""

import copy
from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from netwright._state import _settings, _tree
from netwright._state._digest import form_of
from netwright._state._entries import Entry
from netwright._state._holdings import Holdings
from netwright._state._objects import _modules, _optimizers, _schedulers
from netwright._state._objects._optimizers import Amendment
from netwright._state._restart import Restart
from netwright._state._saved import OPTIMIZERS
from netwright._state._settings import GROUPS, Change
from netwright._state._tree import Keys, dotted
from netwright.errors import CheckpointError


class Loading:
    """Loads some entries. What it takes from the checkpoint is used up."""

    def __init__(self, entries: Mapping[str, Entry], restart: Restart) -> None:
        self._entries = entries
        self._held = Holdings(entries.values())
        self._restart = restart
        self._saved = restart.saved
        self._changes: dict[str, dict[str, Change]] = {}
        self._amendments: dict[int, Amendment] = {}
        self._settled: set[int] = set()  # the ids of objects that take no saved state

    def run(self, names: Collection[str]) -> None:
        for change in self._restart.changes:
            self._settle(change)
        for place, optimizer in self._held.optimizers.items():
            if self._held.entry_of[place] in names and id(optimizer) not in self._amendments:
                self._guarded(self._held.entry_of[place], partial(self._amend, place, optimizer))
        self._adapt_modules(names)
        # A dict may share memory with a module, and then the module's own values are to win.
        for name in sorted(names, key=lambda name: _tree.is_stateful(self._entries[name].root)):
            self._guarded(name, partial(self._write, name))

    def nested(self, names: Collection[str]) -> None:
        """Load the optimizers inside other objects, whatever those have made of them."""
        for place, state in self._saved.states.pop(OPTIMIZERS, {}).items():
            optimizer = self._held.nested.get(place)
            if optimizer is not None and (name := self._held.entry_of[place]) in names:
                self._guarded(name, partial(self._load, (place,), optimizer, state))

    def _adapt_modules(self, names: Collection[str]) -> None:
        """If the saved run was built alike, any other shape or dtype is its own work."""
        alike = {*names} - {change.subject.entry for change in self._restart.changes}
        for place, added in self._saved.layout.get("added", {}).items():
            if self._held.entry_of.get(place) in alike:
                module = self._held.modules[place]
                near = chain(module.parameters(), self._held.tensors.values(), [torch.empty(0)])
                _modules.declare(module, added, next(near).device)
        for path, part in self._held.each_part() if self._saved.settings else ():
            state = _tree.at(self._saved.states, path) if isinstance(part, nn.Module) else None
            if path[0] in alike and isinstance(state, Mapping):
                _modules.adapt(part, state)
        self._held = Holdings(self._entries.values())

    def _guarded(self, name: str, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            raise CheckpointError(
                f"{self._saved.source}: state[{name!r}] cannot be restored: {error}\n"
                "Build it as the saved run did, or choose another directory to start afresh."
            ) from error

    def _settle(self, change: Change) -> None:
        """Put the winner of a plain setting where the loser is, and note any other change."""
        subject = change.subject
        if not change.is_plain:
            self._changes.setdefault(change.place, {})[change.key] = change
        elif self._restart.script_wins(change) or self._follows_amended(subject.object):
            members, key = _settings.stored_key(change, self._saved) or ({}, "")
            own = _tree.members(subject.object) or vars(subject.object)
            members[key] = copy.deepcopy(own[change.key])
        else:
            subject.values[change.key] = change.saved

    def _follows_amended(self, scheduler: object) -> bool:
        """Say whether an object holds the learning rates of an optimizer that is amended."""
        optimizer = getattr(scheduler, "optimizer", None)
        changes = self._restart.changes
        return any(c.subject.object is optimizer and c.key.startswith("lr ") for c in changes)

    def _amend(self, place: str, optimizer: Optimizer) -> None:
        """Decide which settings of an optimizer stay, and move its schedulers to match."""
        held = self._held
        changes = self._changes.get(place, {})
        self._amendments[id(optimizer)] = amendment = Amendment()
        names = held.stable_names()
        recorded = self._saved.settings.get(place, {})
        ratios = {}
        for number, group in enumerate(optimizer.param_groups):
            name = _settings.group_name(group, names)
            keys = {key for key in group if f"{key} {name}" in changes}
            if GROUPS in changes and f"lr {name}" not in recorded:
                keys = {*group}
            elif (rate := changes.get(f"lr {name}")) is not None and rate.saved:
                ratios[number] = rate.built / rate.saved
            amendment.kept[number] = keys | {"initial_lr"} if "lr" in keys else keys
        if GROUPS in changes:
            amendment.regrouped = _regrouped(changes[GROUPS], held.tensors)
        if "class" in changes:  # another algorithm has no use for the state
            self._settled.add(id(optimizer))
        rows = _optimizers.members(optimizer, self._groups(place), held.tensors)
        pairs = zip(rows, optimizer.param_groups, strict=False)
        is_permuted = any({*map(id, a)}.isdisjoint(map(id, b["params"])) for a, b in pairs if a)
        is_moved = is_permuted or any("lr" in keys for keys in amendment.kept.values())
        self._reschedule(place, optimizer, ratios, is_moved=is_moved or "class" in changes)

    def _reschedule(
        self, place: str, optimizer: Optimizer, ratios: Mapping[int, float], *, is_moved: bool
    ) -> None:
        schedulers = {
            path: part
            for path, part in self._held.each_part()
            if _optimizers.inner(getattr(_schedulers.inner(part), "optimizer", None)) is optimizer
            and _tree.at(self._saved.states, path) is not None
        }
        if not (is_moved or any(dotted(*path) in self._changes for path in schedulers)):
            return
        kept = self._amendments[id(optimizer)].kept
        before = [dict(group) for group in optimizer.param_groups]
        for path, part in schedulers.items():
            scheduler: Any = _schedulers.inner(part)
            state = _tree.at(self._saved.states, path)
            if len(schedulers) == 1 and _schedulers.replay(scheduler, state):
                self._settled.add(id(part))
                for number, group in enumerate(optimizer.param_groups):
                    moved = (key for key in group if group[key] is not before[number].get(key))
                    kept[number] |= {"lr", "initial_lr", *moved}
                return
            built = scheduler.state_dict()
            changed = {key.partition(".")[0] for key in self._changes.get(dotted(*path), ())}
            state |= {key: built[key] for key in (*changed, "base_lrs") if key in built}
        # What the schedulers have made of the old rate, they make of the new one.
        paths = (p for p, part in self._held.each_part() if _optimizers.inner(part) is optimizer)
        saved = _tree.at(self._saved.states, (*next(paths, ()), "param_groups")) or ()
        for number, ratio in ratios.items() if schedulers else ():
            if number < len(saved):
                saved[number]["lr"] *= ratio
                kept[number].discard("lr")

    def _groups(self, place: str) -> _optimizers.Groups | None:
        return self._saved.layout.get("groups", {}).get(place)

    def _write(self, name: str) -> None:
        entry = self._entries[name]
        layout = self._saved.layout
        state = self._saved.states.pop(name)
        moved = layout.get("moved", {}).get(name, {})
        new = {
            id(value): self._fitted((name, *keys), entry.start[keys], value)
            for keys, value in _tree.walk(state, lambda k, _: _tree.is_stateful(entry.start.get(k)))
            if keys in entry.start and keys not in moved
        }
        removed = layout["removed"].get(name, {}) if "removed" in layout else None
        state = _tree.substitute(state, {k: v for k, v in new.items() if v is not None})
        entry.write(state, moved, removed, lambda keys, *rest: self._load((name, *keys), *rest))

    def _fitted(self, path: Keys, own: object, saved: object) -> object:
        """Return what a loose tensor or generator is to take, if that is not the saved value."""
        if _tree.is_generator(own):
            is_own = self._restart.is_new_rank and any(
                leaf[: len(path)] == path for leaf in self._saved.differing
            )
            return copy.deepcopy(_tree.storable(own)) if is_own else None
        if not (isinstance(own, torch.Tensor) and isinstance(saved, torch.Tensor)):
            return None
        changes = self._changes.get(dotted(*path), {})
        is_unknown = isinstance(own, nn.Parameter) and not self._saved.settings
        if own.shape != saved.shape and ("shape" in changes or is_unknown):
            raise ValueError(f"it was saved as {form_of(saved)}, and is {form_of(own)}.")
        return saved.to(own.dtype) if "dtype" in changes or is_unknown else None

    def _load(self, path: Keys, own: Any, state: Any) -> None:
        place = dotted(*path)
        restart = self._restart
        is_amended = path[0] in restart.amend
        if id(_optimizers.inner(own) or own) in self._settled:
            return
        if isinstance(own, nn.Module):
            _modules.write(own, state, partly=is_amended)
        elif (optimizer := _optimizers.inner(own)) is not None:
            amendment = self._amendments.get(id(optimizer), Amendment())
            _optimizers.write(own, state, self._groups(place), self._held.tensors, amendment)
        elif hasattr(own, "_resume"):
            each = self._saved.ranks.get(str(path[0]), ())
            ranks = [_tree.at(entry, path[1:]) for entry in each]
            ranks = ranks or [state] * self._saved.about["world_size"]
            ranks_before = ranks if restart.is_resized else None
            own._resume(state, ranks=ranks_before, amended=is_amended, exact=restart.exact)
        else:
            own.load_state_dict(state)
        if isinstance(own, torch.amp.GradScaler) and self._held.tensors:
            # Its scale is made at this call, which a rank with no batch in a step would not make.
            own.scale(torch.ones((), device=next(iter(self._held.tensors.values())).device))


def _regrouped(change: Change, tensors: Mapping[str, torch.Tensor]) -> set[int]:
    """Return the ids of the parameters that the script has added, dropped or moved."""
    before, now = (
        {name: min(group) for group in groups for name in group}
        for groups in (change.saved, change.built)
    )
    moved = (name for name in before | now if before.get(name) != now.get(name))
    return {id(tensors[name]) for name in moved if name in tensors}
