"""Which of an optimizer's settings are the script's, and where its schedulers then stand."""

from collections.abc import Mapping
from typing import Any

from netwright._state import _tree
from netwright._state._changes import GROUPS, Change
from netwright._state._inventory import Inventory
from netwright._state._objects import _optimizers, _schedulers
from netwright._state._objects._optimizers import Amendment
from netwright._state._restart import Restart
from netwright._state._settings import group_name
from netwright._state._tree import dotted


def amend(place: str, held: Inventory, restart: Restart) -> Amendment:
    """Decide for one optimizer. This may step its scheduler, or alter the saved state."""
    optimizer = held.optimizers[place]
    changes = restart.changes_at(place)
    amendment = Amendment()
    names = held.stable_names()
    recorded = restart.saved.settings.get(place, {})
    ratios = {}
    for number, group in enumerate(optimizer.param_groups):
        name = group_name(group, names)
        keys = {key for key in group if f"{key} {name}" in changes}
        if GROUPS in changes and f"lr {name}" not in recorded:
            keys = {*group}
        elif (rate := changes.get(f"lr {name}")) and rate.saved:
            ratios[number] = rate.built / rate.saved
        amendment.kept[number] = keys | {"initial_lr"} if "lr" in keys else keys
    if GROUPS in changes:
        amendment.regrouped = {id(held.tensors.get(name)) for name in _regrouped(changes[GROUPS])}
    if "class" in changes:  # another algorithm has no use for the state
        amendment.settled.add(id(optimizer))
    rows = _optimizers.members(optimizer, restart.saved.groups(place), held.tensors)
    pairs = zip(rows, optimizer.param_groups, strict=False)
    is_permuted = any({*map(id, a)}.isdisjoint(map(id, b["params"])) for a, b in pairs if a)
    has_new_rate = any("lr" in keys for keys in amendment.kept.values())
    is_moved = is_permuted or has_new_rate or "class" in changes
    _reschedule(place, held, restart, amendment, ratios, is_moved=is_moved)
    return amendment


def _reschedule(
    place: str,
    held: Inventory,
    restart: Restart,
    amendment: Amendment,
    ratios: Mapping[int, float],
    *,
    is_moved: bool,
) -> None:
    optimizer = held.optimizers[place]
    states = restart.saved.states
    schedulers = {
        path: part
        for path, part in held.by_path.items()
        if _optimizers.inner(getattr(_schedulers.inner(part), "optimizer", None)) is optimizer
        and _tree.at(states, path) is not None
    }
    before = [dict(group) for group in optimizer.param_groups]
    for path, part in schedulers.items():
        scheduler: Any = _schedulers.inner(part)
        changes = restart.changes_at(dotted(*path))
        if not (is_moved or changes):
            continue
        state = _tree.at(states, path)
        if len(schedulers) == 1 and _schedulers.replay(scheduler, state):
            amendment.settled.add(id(part))
            for number, group in enumerate(optimizer.param_groups):
                moved = (key for key in group if group[key] is not before[number].get(key))
                amendment.kept[number] |= {"lr", "initial_lr", *moved}
            return
        built = scheduler.state_dict()
        changed = {key.partition(".")[0] for key in changes}
        state |= {key: built[key] for key in (*changed, "base_lrs") if key in built}
    # What schedulers have made of the old rate, they make of the new one. So do timm's.
    saved = _tree.at(states, (*held.path_of[place], "param_groups")) or ()
    for number, group in enumerate(saved):
        if number in ratios and (schedulers or "initial_lr" in group):
            group["lr"] *= ratios[number]
            amendment.kept[number].discard("lr")


def _regrouped(change: Change) -> list[str]:
    """Name the parameters that the script has added, dropped or moved."""
    before, now = (
        {name: min(group) for group in groups for name in group}
        for groups in (change.saved, change.built)
    )
    return [name for name in before | now if before.get(name) != now.get(name)]
