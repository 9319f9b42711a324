"""Give the entries their saved state, and keep those of the script's settings that are to win."""

import copy
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from netwright._state import _tree
from netwright._state._amendment import amend
from netwright._state._digest import form_of
from netwright._state._entries import Entry
from netwright._state._inventory import Inventory
from netwright._state._objects import _modules, _optimizers
from netwright._state._objects._optimizers import Amendment
from netwright._state._restart import Restart
from netwright._state._saved import OPTIMIZERS
from netwright._state._tree import Keys, dotted
from netwright.errors import CheckpointError


class Restore:
    """Loads some entries. What it takes from the checkpoint is used up."""

    def __init__(self, entries: Mapping[str, Entry], restart: Restart) -> None:
        self._entries = entries
        self._held = Inventory(entries.values())
        self._restart = restart
        self._saved = restart.saved
        self._amendments: dict[int, Amendment] = {}

    def run(self, names: Collection[str]) -> None:
        self._settle_plain_values()
        for place, optimizer in self._held.optimizers.items():
            name = self._held.entry_of[place]
            if name in names and id(optimizer) not in self._amendments:
                with self._naming(name):
                    self._amendments[id(optimizer)] = amend(place, self._held, self._restart)
        self._adapt_modules(names)
        # A dict may share memory with a module, and then the module's own values are to win.
        for name in sorted(names, key=lambda name: _tree.is_stateful(self._entries[name].root)):
            with self._naming(name):
                self._write(name)

    def nested(self, names: Collection[str]) -> None:
        """Load the optimizers inside other objects, whatever those have made of them."""
        for place, state in self._saved.states.pop(OPTIMIZERS, {}).items():
            if place in self._held.nested and (name := self._held.entry_of[place]) in names:
                with self._naming(name):
                    self._load((place,), self._held.nested[place], state)

    def _settle_plain_values(self) -> None:
        """Put the winner of each where the loser is."""
        for change in self._restart.changes:
            subject = change.subject
            if change.stored and self._restart.script_wins(change):
                members, key = change.stored
                own = _tree.members(subject.object) or vars(subject.object)
                members[key] = copy.deepcopy(own[change.key])
            elif change.stored:
                subject.values[change.key] = change.saved

    def _adapt_modules(self, names: Collection[str]) -> None:
        """If the saved run was built alike, any other shape or dtype is its own work."""
        alike = {*names} - {c.subject.entry for c in self._restart.changes if c.stored is None}
        for place, added in self._saved.layout.get("added", {}).items():
            if self._held.entry_of.get(place) in alike:
                module = self._held.modules[place]
                near = chain(module.parameters(), self._held.tensors.values(), [torch.empty(0)])
                _modules.declare(module, added, next(near).device)
        for path, part in self._held.by_path.items() if self._saved.settings else ():
            state = _tree.at(self._saved.states, path) if isinstance(part, nn.Module) else None
            if path[0] in alike and isinstance(state, Mapping):
                _modules.adapt(part, state)
        self._held = Inventory(self._entries.values())

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise CheckpointError(
                f"{self._saved.source}: state[{name!r}] cannot be restored: {error}\n"
                "Build it as the saved run did, or choose another directory to start afresh."
            ) from error

    def _write(self, name: str) -> None:
        layout = self._saved.layout
        self._entries[name].write(
            self._saved.states.pop(name),
            moved=layout.get("moved", {}).get(name, {}),
            removed=layout["removed"].get(name, {}) if "removed" in layout else None,
            load=lambda keys, own, saved: self._fill((name, *keys), own, saved),
        )

    def _fill(self, path: Keys, own: Any, saved: Any) -> bool:
        if _tree.is_stateful(own) and (len(path) == 1 or type(own) is not type(saved)):
            self._load(path, own, saved)
            return True
        if _tree.is_generator(own) and self._restart.is_new_rank:
            is_per_rank = any(leaf[: len(path)] == path for leaf in self._saved.differing)
            return is_per_rank or _tree.fill_value(own, saved)  # such a one stays as it was built
        if torch.is_tensor(own) and torch.is_tensor(saved):
            changes = self._restart.changes_at(dotted(*path))
            is_unknown = isinstance(own, nn.Parameter) and not self._saved.settings
            if own.shape != saved.shape and ("shape" in changes or is_unknown):
                raise ValueError(f"it was saved as {form_of(saved)}, and is {form_of(own)}.")
            saved = saved.to(own.dtype) if "dtype" in changes or is_unknown else saved
        return _tree.fill_value(own, saved)

    def _load(self, path: Keys, own: Any, state: Any) -> None:
        restart = self._restart
        is_amended = path[0] in restart.amend
        optimizer = _optimizers.inner(own)
        if any(id(optimizer or own) in each.settled for each in self._amendments.values()):
            return
        if isinstance(own, nn.Module):
            _modules.write(own, state, partly=is_amended)
        elif optimizer is not None:
            groups = self._saved.groups(dotted(*path))
            amendment = self._amendments.get(id(optimizer), Amendment())
            _optimizers.write(own, state, groups, self._held.tensors, amendment)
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
