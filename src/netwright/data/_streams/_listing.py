"""What a state keeps of a list of shards, and how it finds them again among more.

A state's shards stay in the order in which they joined the run, wherever a glob sorts the new
ones. For that it has a short hash of each name. A list that is too long for those can only grow
at its end.
"""

import hashlib
import pickle
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from netwright.data._checks import check_same
from netwright.data._digest import digest
from netwright.data._streams._shards import Shards, plain
from netwright.errors import ArgumentError, StateError

MOST_NAMES = 2048
_DIGITS = 8


def identity(shards: Shards[Any], *, with_sizes: bool) -> dict[str, Any]:
    """Return what must be the same for a state to fit."""
    names = [*map(plain, shards._shards)]
    counts = shards._sizes().astype("<i8").tobytes() if with_sizes else b""
    code = hashlib.sha256(b"%d" % digest(names, sampled=True) + counts).hexdigest()[:16]
    summary = f"{len(names)} shards" + (f", {len(shards)} samples" if with_sizes else "")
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


def short_names(shards: Shards[Any], most: int) -> dict[str, str]:
    """Return a state's entry of names, if there are few enough or the order needs it."""
    is_wanted = shards._is_moved or len(shards._shards) <= most
    return {"names": "".join(map(_short_name, shards._shards))} if is_wanted else {}


def _short_name(shard: object) -> str:
    return f"{digest(plain(shard)):016x}"[-_DIGITS:]


def fitted(
    saved: Mapping[str, Any], listed: Shards[Any], owner: str, amend: bool, *, with_sizes: bool
) -> tuple[Shards[Any], int]:
    """Return the shards with those of a state first and in its order, and how many it has."""
    everything = range(len(listed._shards))
    known = _find(saved, listed) or [*everything[: int(saved["shards"].partition(" ")[0])]]
    added = sorted({*everything} - {*known})
    old = listed._selected(known)
    if old._is_counted and "sizes" in saved:
        old._counts[:] = saved["sizes"][: len(known)]
    own = identity(old, with_sizes=with_sizes)
    try:
        check_same(saved, {key: own[key] for key in own if key in saved}, owner)
    except StateError as error:
        hint = " New shards must come last in the list." if added and "names" not in saved else ""
        raise StateError(f"{error}{hint}") from None
    if added and not amend:
        raise StateError(
            f"This {owner} has {len(added):,} shards that the state was saved without. To read "
            "them from here on, name the loader in amend=."
        )
    listed._counts[known] = old._counts
    listed._file_sizes[known] = old._file_sizes
    if with_sizes:
        listed._sizes()
    return listed._selected(known + added), len(known)


def _find(saved: Mapping[str, Any], shards: Shards[Any]) -> list[int] | None:
    """Return the numbers of the shards that a state names, if all are there."""
    wanted = re.findall("." * _DIGITS, saved.get("names", ""))
    places = defaultdict(list)
    for number, shard in enumerate(shards._shards if wanted else ()):
        places[_short_name(shard)].append(number)
    found = [places[name].pop(0) for name in wanted if places[name]]
    return found if len(found) == len(wanted) else None
