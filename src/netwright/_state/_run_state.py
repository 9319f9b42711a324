"""Everything that changes in a run: captured from all ranks, and put back on each.

The life cycle only decides when this happens, and where the result is stored.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from netwright._private.torch.fsdp import is_flattened
from netwright._state import _environment, _finite, _tree
from netwright._state._digest import digest
from netwright._state._entries import RESERVED, Entry, States, checked, is_reserved
from netwright._state._inventory import Inventory
from netwright._state._kinds import KINDS
from netwright._state._kinds._fsdp import reshard
from netwright._state._objects import _optimizers
from netwright._state._objects._growth import Growth
from netwright._state._ranks import _placement
from netwright._state._ranks._pieces import Assembly, Fetch
from netwright._state._ranks._placement import PER_RANK, SAME, Parts, Splitter
from netwright._state._restart import Restart, Tie, ties
from netwright._state._restore import Restore
from netwright._state._saved import (
    DEPARTED,
    LAYOUT,
    OPTIMIZERS,
    VERSION,
    About,
    Layout,
    Saved,
    rank_key,
)
from netwright._state._settings import Settings
from netwright._state._tree import Keys
from netwright._warmup import warm_up
from netwright._wording import suggestion
from netwright.errors import ArgumentError, CheckpointError
from netwright.parallel._internal import (
    Group,
    RngState,
    capture_rng,
    keep_threads,
    reseed_rng,
    restore_rng,
)


class RunState:
    """The entries of a run. Make it once the script has built them, and right before `restore`.

    Args:
        state: The entries, by name.
        ddp: DDP wrappers that may be around them, and are no entries themselves.
    """

    def __init__(
        self, state: Mapping[str, object], ddp: Collection[DistributedDataParallel] = ()
    ) -> None:
        warm_up()
        self.entries = {name: Entry(name, root) for name, root in checked(state).items()}
        self._ddp = ddp
        held = self._resharded_inventory()
        self._settings = Settings(held)
        self._growth = Growth(held.modules)
        self._kinds = [kind(held) for kind in KINDS]
        self._first_rng = digest(torch.get_rng_state())
        self._was_alike: dict[Keys, bool] = {}
        self._departed: list[object] = []
        self.masks = _finite.masks(held)
        self.weights: dict[str, torch.Tensor] = {}  # this rank's, at the last capture

    def close(self) -> None:
        self._settings.close(self.inventory())

    def inventory(self, without: Collection[str] = ()) -> Inventory:
        entries = [entry for name, entry in self.entries.items() if name not in without]
        return Inventory(entries, self._ddp)

    def _resharded_inventory(self) -> Inventory:
        held = self.inventory()
        return self.inventory() if reshard(held) else held

    def first_non_finite(self) -> str | None:
        """Name a weight of this rank that is not finite, though it was when the run began."""
        levels = _finite.masks(self.inventory())
        return next((name for name in levels if levels[name] > self.masks.get(name, 0)), None)

    def capture(self, *, skip: Collection[str] = (), in_step: bool = True) -> States:
        """Return this rank's state but for the RNG's. It shares its tensors with the run.

        Args:
            skip: Entries whose state dicts somebody else stores.
            in_step: Whether a training step has just ended, with no validation since.
        """
        held = self._resharded_inventory()
        self.weights = _finite.weights(held)
        entries = self.entries.items()
        moved = {name: _tree.moves(entry.start, held.parts[name]) for name, entry in entries}
        removed = {name: entry.removed() for name, entry in entries}
        layout: Layout = {
            "settings": self._settings.record(),
            "in_step": in_step,
            "masks": self.masks,
            "groups": {n: _optimizers.describe(o, held.names) for n, o in held.optimizers.items()},
            "added": self._growth.added(held.modules),
            "moved": {name: each for name, each in moved.items() if each},
            "removed": {name: each for name, each in removed.items() if each},
        }
        return (
            {name: entry.read(held.parts[name]) for name, entry in entries if name not in skip}
            | {kind.name: kind.read(held) for kind in self._kinds}
            | {OPTIMIZERS: {place: _optimizers.read(o) for place, o in held.nested.items()}}
            | {LAYOUT: layout}
        )

    def gather(self, states: States, group: Group, *, rng: RngState | None = None) -> States:
        """Like `divide`, for a checkpoint of one file."""
        return self.divide(states, group, rng=rng)[0]

    def divide(
        self,
        states: States,
        group: Group,
        split: Splitter | None = None,
        *,
        presume: bool = False,
        everywhere: bool = False,
        rng: RngState | None = None,
    ) -> tuple[dict[str, Any], Parts]:
        """Join what the ranks have captured into the dict to store, and this rank's own share.

        Args:
            states: This rank's.
            group: The ranks of the run, which all make this call.
            split: Makes the stand-in for a tensor in the ranks' own files.
            presume: Whether the caller compares `Parts.presumed`, and tells `distrust` the rest.
            everywhere: Whether every rank's dict is whole, or only rank 0's.
            rng: An earlier RNG state to store.
        """
        held = self.inventory() if group.size > 1 else Inventory([])
        paths = (held.path_of[n] for n, o in held.optimizers.items() if _optimizers.share_of(o))
        shares = [(*path, "state") for path in paths if path[0] in states]
        was_alike = self._was_alike if presume and not everywhere else {}
        parts = _placement.place(states, group, split, shares, was_alike)
        if everywhere and not parts.has_files:  # no rank has rank 0's tensors to refer to
            parts.states = states
        differing = [*dict.fromkeys(p[0] for p, how in parts.placement.items() if how == PER_RANK)]
        own = {path: _tree.at(parts.states, path) for path in shares}
        rest: Any = {name: parts.states[name] for name in states if name in differing}
        rest = _tree.substitute(rest, {id(own[path]): (SAME, *path[1:]) for path in own})
        part = {
            "generators": rng or capture_rng(),
            "state": rest if group.rank or everywhere else {},
            "first_rng": self._first_rng,
            "unusual": parts.unusual,
            "shares": own,
        }
        ranks: list[Any] = group.each(lambda: part) if everywhere else group.gather(part)
        for of_rank in ranks:
            for path, share in of_rank.pop("shares").items():
                own[path] |= share
        first, *others = [of_rank["generators"] for of_rank in ranks] or [{}]
        roots = {name: entry.root for name, entry in self.entries.items() if name in differing}
        about: About = {
            "version": VERSION,
            "world_size": group.size,
            "names": [*states],
            "per_rank": [*map(str, differing)],
            "placement": parts.placement,
            "sharded": [name for name in roots if _is_flat(roots[name])],
            "shared": [name for name in roots if _is_shared(roots[name])],
            "same_rng": [k for k in first if all(other.get(k) == first[k] for other in others)],
            "has_departed": bool(self._departed),
            "environment": _environment.describe(),
        }
        whole = parts.states | {RESERVED: about} | {rank_key(r): v for r, v in enumerate(ranks)}
        return whole | ({DEPARTED: self._departed} if self._departed else {}), parts

    def distrust(self, path: Keys) -> None:
        """Compare a tensor before each save from now on: it was presumed alike, and was not."""
        self._was_alike[path] = False

    def assemble(self, saved: Saved, kind: type, fetch: Fetch) -> None:
        """Replace each instance of `kind` in what was read by a tensor."""
        held = self.inventory()
        assembly = Assembly(saved, held, kind, fetch)
        own = {name: partial(e.read, held.parts[name]) for name, e in self.entries.items()}
        tied = ties(saved, held)
        for name, state in saved.states.items():
            saved.states[name] = assembly.filled(name, state, own.get(name, dict))
            if tied.get(name) is Tie.NONE:
                saved.ranks[name] = [assembly.filled(name, s, None) for s in saved.ranks[name]]
        for lost in saved.lost.values():
            for name in _kept(lost, tied):
                lost[name] = assembly.filled(name, lost[name], None)

    def restore(
        self,
        saved: Saved,
        group: Group,
        *,
        reset: Collection[str] = (),
        forked: bool = False,
        exact: bool = True,
        amend: Collection[str] = (),
    ) -> None:
        """Put back all that `saved` has, and the RNG state. Every rank makes this call.

        Args:
            saved: Is used up. An entry that it lacks keeps its state dict.
            group: The ranks of this run.
            reset: Entries to leave as the script made them.
            forked: Whether another run continues from here.
            exact: Whether to refuse what cannot continue as it was.
            amend: Entries whose settings are the script's.
        """
        held = self.inventory(reset)
        names = [name for name in self.entries if name not in reset]
        restart = Restart(
            saved,
            amend,
            exact,
            forked,
            changes=self._settings.changes(saved, names),
            draws_alike=saved.first_rng == self._first_rng,
            spared=self._spared(held, names),
        )
        tied = ties(saved, held)
        stored = {k: saved.states[k.name] for k in self._kinds if k.name in saved.states}

        def check() -> None:
            restart.check_ranks(tied)
            restart.check_settings()
            for kind, value in stored.items():
                kind.check(held, value, restart)

        group.own(check)
        for kind in stored:
            if kind.name in saved.ranks:
                stored[kind] = kind.merge(stored[kind], saved.ranks[kind.name])
            kind.prepare(held, stored[kind], restart)
        entries = Restore(self.entries, restart)
        entries.run([name for name in names if name in saved.states])
        entries.nested(names)
        held = self.inventory(reset)
        for kind, value in stored.items():
            kind.write(held, value, restart)
        lost = {r: {n: state[n] for n in _kept(state, tied)} for r, state in saved.lost.items()}
        self._departed = saved.departed + [{"rank": r, "state": s} for r, s in lost.items() if s]
        self.masks = saved.layout.get("masks", self.masks)
        self._restore_process(restart, group.rank, is_whole=not reset)

    def check_names(self, saved: Saved, reset: Collection[str], amend: Collection[str]) -> None:
        """Refuse a checkpoint of other entries than these."""
        own = set(self.entries)
        names = {name for name in saved.about["names"] if not is_reserved(name)}
        for name in {*reset} - names - own:
            raise ArgumentError(
                f"reset names {name!r}, which is neither in state nor in {saved.source}. "
                + suggestion(name, own)
            )
        if differing := (names ^ own) - {*reset, *amend}:
            raise CheckpointError(
                f"{saved.source} holds {sorted(names)}, but state has {sorted(own)}. Give the same "
                f"names, or pass amend={sorted(differing)} to go on with these. With start_from, "
                "list the names that differ in reset."
            )

    def load_entries(
        self, saved: Saved, names: Collection[str], amend: Collection[str] = ()
    ) -> None:
        """Give some entries their saved values now, ahead of `restore`."""
        names = [name for name in names if name in saved.states]
        restart = Restart(saved, amend, changes=self._settings.changes(saved, names))
        restart.check_settings()
        Restore(self.entries, restart).run(names)

    def _spared(self, restored: Inventory, names: Collection[str]) -> set[int]:
        left = self.inventory(without=names)
        spared = {id(p) for module in left.modules.values() for p in module.parameters(False)}
        return spared | set(map(id, left.by_path.values())) | (left.names.keys() - restored.names)

    def _restore_process(self, restart: Restart, rank: int, *, is_whole: bool) -> None:
        """Restore the RNG state and the number of threads."""
        about = restart.saved.about
        environment = about.get("environment", {})
        parts = self.inventory().by_path.values()
        has_steps = any(getattr(part, "micro_batches", None) for part in parts)
        # On another number of ranks, the same threads give the same bits only in micro-batches.
        is_comparable = is_whole and restart.exact and (has_steps or not restart.is_resized)
        if is_comparable and "threads" in environment:
            keep_threads(int(environment["threads"]))
        if is_whole and not rank:
            _environment.warn_of_changes(restart.saved.source, environment)
        if (rng := restart.saved.rng) is None:
            return
        restore_rng(rng)
        if restart.is_new_rank:  # it gets streams of its own, but for those that all have alike
            alike = about.get("same_rng", ()) if has_steps or about["world_size"] > 1 else ()
            reseed_rng(rng, rank)
            mixed: Any = {**capture_rng(), **{k: v for k, v in rng.items() if k in alike}}
            restore_rng(mixed)


def _kept(lost: States, tied: Mapping[str, Tie]) -> list[str]:
    """Name the entries of a lost rank that no other takes over, and that go on being stored."""
    return [name for name in lost if Tie.NONE < tied.get(name, Tie.NONE) < Tie.WEIGHTS]


def _is_shared(root: object) -> bool:
    return not hasattr(root, "_resume") and not getattr(root, "_state_is_per_rank", True)


def _is_flat(root: Any) -> bool:
    if isinstance(root, torch.optim.Optimizer):
        return any(map(is_flattened, _optimizers.parameters_of(root)))
    return isinstance(root, nn.Module) and any(map(is_flattened, root.parameters()))
