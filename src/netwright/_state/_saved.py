"""The dict that a checkpoint stores, and one rank's part of it.

It has rank 0's value of each entry under the entry's name, facts about the whole under
"netwright", and what no state dict holds under names that begin with "netwright.". Under
"netwright.rank.N" are that rank's RNG state, and its entries that differ among the ranks.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

from netwright._state import _tree
from netwright._state._dtensors import Sharding
from netwright._state._entries import RESERVED, States
from netwright._state._environment import Environment
from netwright._state._objects._growth import Added
from netwright._state._objects._optimizers import Groups
from netwright._state._ranks._placement import PER_RANK, SAME
from netwright._state._tree import Keys
from netwright.errors import CheckpointError
from netwright.parallel._internal import RngState, world_size

VERSION = 3
GRADIENTS = f"{RESERVED}.gradients"
ATTRIBUTES = f"{RESERVED}.attributes"
FLAGS = f"{RESERVED}.flags"
OPTIMIZERS = f"{RESERVED}.optimizers"
LAYOUT = f"{RESERVED}.layout"
DEPARTED = f"{RESERVED}.departed"
_BUFFERS = f"{RESERVED}.buffers"  # of version 2


class About(TypedDict):
    """What is stored under "netwright". Whoever stores it may add keys of their own."""

    version: int
    world_size: int
    names: list[str]
    per_rank: list[str]
    placement: NotRequired[dict[Keys, Sharding | str]]
    sharded: NotRequired[list[str]]  # the shards of the older FullyShardedDataParallel
    shared: NotRequired[list[str]]  # of which another number of ranks all take rank 0's
    same_rng: NotRequired[list[str]]  # the global generators on which all ranks agreed
    has_departed: NotRequired[bool]
    environment: NotRequired[Environment]


class Layout(TypedDict, total=False):
    """How the script built the entries, and how the run has rearranged them."""

    settings: dict[str, dict[str, Any]]
    in_step: bool
    masks: dict[str, int]
    groups: dict[str, Groups]
    added: Added
    moved: dict[str, _tree.Moves]
    removed: dict[str, dict[Keys, list[object]]]


def rank_key(rank: int) -> str:
    return f"{RESERVED}.rank.{rank}"


@dataclass
class Saved:
    """One rank's part of a stored run. Reading it has not touched the run.

    Attributes:
        ranks: On another number of ranks, each saved rank's value of what differed among them.
        lost: For rank 0, what each rank that is gone now had stored by itself.
        departed: For rank 0, what was kept of the ranks that earlier restarts lost.
        first_rng: A digest of torch's RNG state when the script had built the entries.
        unusual: What `Parts.unusual` was.
    """

    source: str
    states: dict[str, Any]
    rng: RngState | None
    about: About
    ranks: dict[str, list[Any]] = field(default_factory=dict)
    lost: dict[int, States] = field(default_factory=dict)
    departed: list[object] = field(default_factory=list)
    first_rng: str | None = None
    unusual: Mapping[Keys, Sharding | str] = field(default_factory=dict)

    @classmethod
    def read(
        cls, source: str, get: Callable[[str], Any], rank: int, skip: Collection[str] = ()
    ) -> "Saved":
        """Pick a rank's part from what `RunState.divide` gave. `get(key)` reads one key of it."""
        get = functools.cache(get)
        about: About = get(RESERVED)
        if about["version"] > VERSION:
            raise CheckpointError(
                f"{source} is a checkpoint of version {about['version']}, and this netwright reads "
                f"up to version {VERSION}. Upgrade netwright."
            )
        size = about["world_size"]
        is_resized = size != world_size()
        own = rank if rank < size else 0

        @functools.cache
        def entry(name: str, of_rank: int) -> object:
            states = get(rank_key(of_rank))["state"]
            return _resolved(states[name], lambda: get(name)) if name in states else get(name)

        names = [name for name in about["names"] if name not in skip]
        shared = about.get("shared", ()) if is_resized else ()
        states = {name: entry(name, 0 if name in shared else own) for name in names}
        part = get(rank_key(own))
        saved = cls(source, states, part["generators"], about, unusual=part.get("unusual", {}))
        saved.first_rng = part.get("first_rng")
        if is_resized:
            differing = [name for name in about["per_rank"] if name in names]
            saved.ranks = {name: [entry(name, r) for r in range(size)] for name in differing}
        if not rank:
            saved.lost = {r: get(rank_key(r))["state"] for r in range(world_size(), size)}
            saved.departed = get(DEPARTED) if about.get("has_departed") else []
        return saved._migrated()

    @classmethod
    def of(cls, source: str, states: States, rng: RngState | None, ranks: int) -> "Saved":
        """Make one from state dicts that were stored in some other way."""
        about: About = {"version": 1, "world_size": ranks, "names": [*states], "per_rank": []}
        return cls(source, states, rng, about)

    @property
    def layout(self) -> Layout:
        layout: Layout = self.states.get(LAYOUT, {})
        return layout

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """Each object's, by its name. Before version 3 there were none."""
        return self.layout.get("settings", {})

    def groups(self, place: str) -> Groups | None:
        """Return which tensors an optimizer had, if the checkpoint says."""
        return self.layout.get("groups", {}).get(place)

    @property
    def differing(self) -> list[Keys]:
        """The leaves that were per rank. Before version 3, whole entries were."""
        if "placement" not in self.about:
            return [(name, None) for name in self.about["per_rank"]]
        return [path for path, how in self.about["placement"].items() if how == PER_RANK]

    def _migrated(self) -> "Saved":
        states = self.states
        if self.about["version"] == 1:  # it kept gradients by optimizer
            old = {n: states.pop(n) for n in [*states] if n.startswith(f"{GRADIENTS}.")}
            states[GRADIENTS] = {
                f"{name.removeprefix(f'{GRADIENTS}.')}.{number}.grad": item["grad"]
                for name, pending in old.items()
                for number, item in pending["state"].items()
            }
        if self.about["version"] == 2:
            states[FLAGS] = states[LAYOUT]
            buffers = states.pop(_BUFFERS, {}) if world_size() > 1 else {}
            flat = buffers | states.pop(ATTRIBUTES, {})
            states[ATTRIBUTES] = {}
            for key, value in flat.items():
                owner, _, attribute = key.rpartition(".")
                states[ATTRIBUTES].setdefault(owner, {})[attribute] = value
        return self


def _resolved(state: object, first: Callable[[], object]) -> object:
    """Return a rank's entry with rank 0's value wherever it names that."""
    new = {
        id(node): _tree.at(first(), node[1:])
        for _, node in _tree.walk(state)
        if type(node) is tuple and node and isinstance(node[0], str) and node[0] == SAME
    }
    return _tree.substitute(state, new)
