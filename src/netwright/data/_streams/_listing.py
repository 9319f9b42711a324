"""What a state keeps of a list of shards, and how it finds them again among more.

A state's shards stay in the order in which they joined the run, wherever a glob sorts the new
ones. For that it has a short hash of each name. A list that is too long for those can only grow
at its end.
"""

import hashlib
import pickle
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from netwright.data._checks import check_same
from netwright.data._digest import digest
from netwright.data._order import Indices
from netwright.data._streams._shards import Shards, plain
from netwright.errors import ArgumentError, StateError

MOST_NAMES = 2048
_DIGITS = 8


def identity(shards: Shards[Any], sizes: Indices | None) -> dict[str, Any]:
    """Return what must be the same for a state to fit."""
    names = [*map(plain, shards._shards)]
    counts = b"" if sizes is None else sizes.astype("<i8").tobytes()
    code = hashlib.sha256(b"%d" % digest(names, sampled=True) + counts).hexdigest()[:16]
    summary = f"{len(names)} shards" + ("" if sizes is None else f", {sizes.sum()} samples")
    if isinstance(names[0], str):  # a URL's query or user part may hold a secret
        summary += f", first {names[0].partition('?')[0].split('@')[-1][-60:]}"
    found = {"shards": f"{summary}, hash {code}"}
    if shards._bytes().any():
        found["files"] = f"{shards._bytes().sum()} bytes, hash {digest(shards._bytes()):x}"
    objects = {id(name): name for name in names if not isinstance(name, str | int | range)}
    if len({digest(name, sampled=True) for name in objects.values()}) < len(objects):
        found["objects"] = _pickled(names)
    return found


def _pickled(names: list[object]) -> str:
    """Tell apart shards whose public attributes and `repr` are the same."""
    try:
        return f"hash {digest([*map(pickle.dumps, names)]):x}"
    except Exception as error:
        raise ArgumentError(
            f"Shards of type {type(names[0]).__name__} cannot be told apart ({error}), so a state "
            "could continue on the wrong one. List names or numbers, and let read open them."
        ) from None


def short_names(shards: Shards[Any]) -> list[str]:
    return [f"{digest(plain(shard)):016x}"[-_DIGITS:] for shard in shards._shards]


class Arrangement(NamedTuple):
    """The numbers of a list's shards: first those that a state knows, in its order."""

    numbers: list[int]
    known: int

    @property
    def is_moved(self) -> bool:
        return self.numbers != sorted(self.numbers)


def arrange(saved: Mapping[str, Any], shards: Shards[Any]) -> Arrangement:
    count = len(shards._shards)
    known = int(saved.get("shards", "1").partition(" ")[0])
    if names := saved.get("names"):
        places = defaultdict(list)
        for number, name in enumerate(short_names(shards)):
            places[name].append(number)
        wanted = [names[start : start + _DIGITS] for start in range(0, len(names), _DIGITS)]
        old = [places[name].pop(0) for name in wanted if places[name]]
        if len(old) == known:
            return Arrangement(old + sorted(set(range(count)) - set(old)), known)
    return Arrangement(list(range(count)), min(known, count))


def check_fits(
    saved: Mapping[str, Any], own: Mapping[str, Any], added: int, owner: str, amend: bool
) -> None:
    """Refuse a state unless `own` is the identity of its shards, and any others are wanted."""
    try:
        check_same(saved, {key: own[key] for key in own if key in {"shards", *saved}}, owner)
    except StateError as error:
        hint = "" if "names" in saved else " New shards must come last in the list."
        raise StateError(f"{error}{hint * bool(added)}") from None
    if added and not amend:
        raise StateError(
            f"This {owner} has {added:,} shards that the state was saved without. To read them "
            "from here on, name the loader in amend=."
        )
