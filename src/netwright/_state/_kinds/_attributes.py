"""What modules and optimizers keep outside their state dicts: counters, tensors and generators.

Plain values are stored once the run has changed them. Tensors are always stored, since the script
may have drawn them at random.
"""

import random
import warnings
from collections.abc import Mapping
from typing import Any, TypedDict

import torch

from netwright._private.torch.modules import buffer_slots
from netwright._state import _tree
from netwright._state._digest import form_of
from netwright._state._entries import RESERVED
from netwright._state._inventory import Inventory
from netwright._state._kinds._kind import Kind
from netwright._state._kinds._slots import Slot, Slots, is_metric
from netwright._state._restart import Restart
from netwright._state._saved import ATTRIBUTES
from netwright._state._tree import Keys, dotted


class _Note(TypedDict, total=False):
    form: str  # of the tensor that the script built
    constant: str  # its digest, if the run has not changed it
    moved: _tree.Moves
    is_buffer: bool
    randoms: list[Keys]  # where a state stands for one of Python's generators


class Attributes(Kind):
    name = ATTRIBUTES

    def __init__(self, held: Inventory) -> None:
        self._start = {slot.place: slot for slot in Slots(held, {}).found}
        self._parts = {place: dict(_tree.walk(s.value)) for place, s in self._start.items()}
        self._forms = {place: _form(slot.value) for place, slot in self._start.items()}

    def read(self, held: Inventory) -> dict[str, object]:
        found: dict[str, Any] = {}
        notes = {}
        constants: dict[object, object] = {}
        for slot in Slots(held, self._start).found:
            start = self._start.get(slot.place)
            is_constant = start is not None and start.digest == slot.digest and not slot.is_running
            if is_constant and not slot.has_tensors:
                continue
            notes[slot.place] = note = self._note(slot)
            value = _stored(slot.value, note)
            if is_constant:
                note["constant"] = slot.digest
                value = constants.setdefault(slot.digest, value)  # each layer may have one mask
            elif start is not None and slot.has_tensors:
                start.is_running = True
            found.setdefault(slot.owner, {})[slot.key] = value
        return found | {RESERVED: notes} if found else {}

    def _note(self, slot: Slot) -> _Note:
        note: _Note = {}
        if form := self._forms.get(slot.place):
            note["form"] = form
        if moved := _tree.moves(self._parts.get(slot.place, {}), dict(_tree.walk(slot.value))):
            note["moved"] = moved
        if slot.is_buffer:
            note["is_buffer"] = True
        return note

    def check(self, held: Inventory, saved: Any, restart: Restart) -> None:
        """Refuse tensors that the script builds otherwise, or take them out of `saved`."""
        differing = {path[1:3] for path in restart.saved.differing if path[0] == self.name}
        for place, note in saved.get(RESERVED, {}).items():
            owner, key = place
            start = self._start.get(place)
            if start is None or (entry := start.entry) not in held.parts:
                continue
            value = saved[owner][key]
            form = self._forms[place]
            is_resized = note.get("form", form) != form
            is_other = note.get("constant", start.digest) != start.digest
            is_other = is_other and not _is_close(start.value, value)
            is_by_rank = restart.is_resized and (is_resized or restart.draws_alike)
            if restart.is_resized and place in differing:
                is_by_rank = "constant" in note or (restart.is_new_rank and start.is_running)
                is_other = is_other or is_by_rank
            if not (is_resized or is_other):
                continue
            name = dotted(*place)
            if entry in restart.amend or is_by_rank:
                del saved[owner][key]
            elif is_resized or (restart.draws_alike and restart.exact):
                how = f"as {form}, and not as {note['form']}" if is_resized else "with other values"
                raise restart.refusal(
                    f"the script builds {name} {how}. Build it as before, or pass "
                    f"amend=[{entry!r}] to go on with the new one. If its values are random, "
                    "exact=False restores the saved ones."
                )
            elif restart.exact:
                warnings.warn(
                    f"{name} is built otherwise at each start, and the saved one is restored. If "
                    f"you have changed it, pass amend=[{entry!r}]. If it is random, set a seed.",
                    stacklevel=2,
                )

    def write(self, held: Inventory, saved: Any, restart: Restart) -> None:
        notes: Mapping[Keys, _Note] = saved.pop(RESERVED, {})
        slots = Slots(held, self._start)
        for name, values in saved.items():
            if (owner := slots.owners.get(name)) is None:
                continue
            for key, value in values.items():
                note = notes.get((name, key), {})
                parts = self._parts.get((name, key), {})
                _write(owner, slots.key_for(key), _revived(value, note), note, parts)
                if (start := self._start.get((name, key))) is not None:
                    start.digest = note.get("constant", start.digest)
                    start.is_running |= start.has_tensors and "constant" not in note


def _write(owner: Any, key: Any, value: Any, note: _Note, parts: Mapping[Keys, object]) -> None:
    target: Any = owner if isinstance(owner, dict | list | tuple) else vars(owner)
    if isinstance(owner, torch.nn.Module):
        if note.get("is_buffer") and not hasattr(owner, key):
            owner.register_buffer(key, None, persistent=False)
        target = buffer_slots(owner) if key in buffer_slots(owner) else target
    if is_metric(owner):
        # Metrics of one collection share their sums, and each would add to them.
        target[key] = _copied(value, owner.device)
        vars(owner)["_computed"] = None
        return
    if "constant" in note and "moved" in note:  # it may stand for several that were equal
        value = _copied(value, None)
    moved = note.get("moved", {})
    value = _tree.fill(parts, value, moved, lambda _, own, saved: _tree.fill_value(own, saved))
    if isinstance(target, dict) or (isinstance(target, list) and key < len(target)):
        target[key] = value


def _stored(value: object, note: _Note) -> object:
    new: dict[int, object] = {}
    for keys, node in _tree.walk(value):
        if isinstance(node, torch.Tensor):
            new[id(node)] = node.detach()
        elif isinstance(node, random.Random):
            new[id(node)] = node.getstate()
            note.setdefault("randoms", []).append(keys)
    return _tree.substitute(value, new)


def _revived(value: object, note: _Note) -> object:
    new = {}
    for keys in note.get("randoms", ()):
        state = _tree.at(value, keys)
        new[id(state)] = generator = random.Random(0)
        generator.setstate(state)
    return _tree.substitute(value, new)


def _copied(value: object, device: torch.device | None) -> object:
    tensors = (node for _, node in _tree.walk(value) if isinstance(node, torch.Tensor))
    return _tree.substitute(value, {id(t): t.to(device, copy=True) for t in tensors})


def _form(value: object) -> str:
    return form_of(value) if hasattr(value, "shape") else ""


def _is_close(own: object, saved: object) -> bool:
    """Say whether two tables differ only as those of two processors may."""
    if not (type(own) is type(saved) is torch.Tensor and _form(own) == _form(saved)):
        return False
    return not own.is_sparse and torch.allclose(own.cpu(), saved.cpu(), rtol=1e-5, atol=1e-6)
