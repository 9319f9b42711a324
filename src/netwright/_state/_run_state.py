"""Everything that changes in a run: captured from all ranks, and put back on each.

The Checkpointer, Lightning's callback and the Trainer only decide when this happens, and where
the result is stored. That result is a dict. It has rank 0's value of each entry under the entry's
name, facts about the whole under "netwright", what no state dict holds under names that begin with
"netwright.", and under "netwright.rank.N" that rank's RNG state and whatever differs among ranks.
"""

import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NotRequired, TypedDict, cast

import torch
from torch import nn
from torch.optim import Optimizer

from netwright._state import _attributes, _environment, _modules, _optimizers, _tree
from netwright._state._entries import RESERVED, Entry, Holdings, checked, dotted
from netwright._state._tree import Keys, Stateful
from netwright._warmup import warm_up
from netwright.archive._internal import Snapshot
from netwright.errors import CheckpointError
from netwright.parallel import _rng
from netwright.parallel._internal import Group, world_size

VERSION = 2
GRADIENTS, ATTRIBUTES = f"{RESERVED}.gradients", f"{RESERVED}.attributes"
BUFFERS, LAYOUT = f"{RESERVED}.buffers", f"{RESERVED}.layout"

States = dict[str, object]


class About(TypedDict):
    """What is stored under "netwright". Whoever stores it may add keys of their own."""

    version: int
    world_size: int
    names: list[str]
    per_rank: list[str]
    sharded: NotRequired[list[str]]  # what only the same number of ranks can use
    shared: NotRequired[list[str]]  # of which another number of ranks all take rank 0's
    environment: NotRequired[_environment.Environment]


class _Layout(TypedDict):
    start: _attributes.Flags
    flags: _attributes.Flags
    in_step: bool
    groups: dict[str, _optimizers.Groups]
    moved: dict[str, _tree.Moves]


@dataclass
class Saved:
    """One rank's part of a stored run. Reading it has not touched the run."""

    source: str
    states: States
    rng: _rng.RngState
    about: About

    @classmethod
    def read(
        cls, source: str, get: Callable[[str], Any], rank: int, skip: Collection[str] = ()
    ) -> "Saved":
        """Pick a rank's part from what `RunState.gather` gave. `get(key)` reads one key of it."""
        about: About = get(RESERVED)
        if about["version"] > VERSION:
            raise CheckpointError(
                f"{source} is a checkpoint of version {about['version']}, and this netwright reads "
                f"up to version {VERSION}. Upgrade netwright."
            )
        own = get(f"{RESERVED}.rank.{rank if rank < about['world_size'] else 0}")
        common = about.get("shared", ()) if about["world_size"] != world_size() else ()
        first = get(f"{RESERVED}.rank.0")["state"] if common else {}
        own_states = {n: state for n, state in own["state"].items() if n not in common}
        own_states |= {name: first[name] for name in common if name in first}
        states = {
            name: own_states[name] if name in own_states else get(name)
            for name in about["names"]
            if name not in skip
        }
        if about["version"] == 1:  # it kept gradients by optimizer
            old = {n: states.pop(n) for n in [*states] if n.startswith(f"{GRADIENTS}.")}
            states[GRADIENTS] = {
                f"{name.removeprefix(f'{GRADIENTS}.')}.{number}.grad": item["grad"]
                for name, pending in old.items()
                for number, item in pending["state"].items()
            }
        return cls(source, states, own["generators"], about)

    @classmethod
    def of(cls, source: str, states: States, rng: _rng.RngState, ranks: int) -> "Saved":
        """Make one from what a trainer stored in a layout of its own, in version 1."""
        about: About = {"version": 1, "world_size": ranks, "names": [*states], "per_rank": []}
        return cls(source, states, rng, about)

    @property
    def layout(self) -> _Layout | None:
        return cast("_Layout | None", self.states.get(LAYOUT))


class RunState:
    """The entries of a run. Make it once the script has built them, and right before `restore`."""

    def __init__(self, state: Mapping[str, object]) -> None:
        warm_up()
        self.entries = {name: Entry(name, root) for name, root in checked(state).items()}
        held = self.holdings()
        self._start = _attributes.flags(held)
        self._hidden = _attributes.HiddenState(held)

    def holdings(self, without: Collection[str] = ()) -> Holdings:
        return Holdings([entry for name, entry in self.entries.items() if name not in without])

    def capture(self, *, skip: Collection[str] = (), in_step: bool = True) -> States:
        """Return this rank's state but for the RNG's. It shares its tensors with the run.

        Args:
            skip: Entries whose state dicts somebody else stores.
            in_step: Whether a training step has just ended, with no validation since.
        """
        held, entries = self.holdings(), self.entries
        names = held.names()
        moved = {n: _tree.moves(entry.start, held.parts[n]) for n, entry in entries.items()}
        layout: _Layout = {
            "start": self._start,
            "flags": _attributes.flags(held),
            "in_step": in_step,
            "groups": {n: _optimizers.describe(o, names) for n, o in held.optimizers.items()},
            "moved": {name: moves for name, moves in moved.items() if moves},
        }
        return {n: entry.read(held.parts[n]) for n, entry in entries.items() if n not in skip} | {
            GRADIENTS: _attributes.gradients(held),
            ATTRIBUTES: self._hidden.read(held),
            LAYOUT: layout,
        }

    def gather(
        self,
        states: States,
        group: Group,
        *,
        everywhere: bool = False,
        rng: _rng.RngState | None = None,
    ) -> States:
        """Join what every rank has captured into what is to be stored.

        Args:
            states: This rank's.
            group: The ranks of the run, which all make this call.
            everywhere: Whether every rank's result is whole, or only rank 0's.
            rng: An earlier RNG state to store.
        """
        own: States = {}
        different: list[str] = []
        sharded = [name for name in states if _is_flat_sharded(self._root(name))]
        if group.size > 1:
            states = states | {BUFFERS: _attributes.local_buffers(self.holdings())}
            different = _differing(group, lambda: {n: self._sample(n) for n in states})
            compared = [n for n in states if n in different + sharded or not self.is_replicated(n)]
            different = _differing(group, lambda: {name: states[name] for name in compared})
            own = {name: states[name] for name in different if group.rank or everywhere}
            if BUFFERS not in different:
                del states[BUFFERS]
        part = {"generators": rng or _rng.capture(), "state": own}
        ranks = group.each(lambda: part) if everywhere else group.gather(part)
        about: About = {
            "version": VERSION,
            "world_size": group.size,
            "names": [*states],
            "per_rank": different,
            "sharded": [name for name in sharded if name in different],
            "shared": [
                n for n in different if not getattr(self._root(n), "_state_is_per_rank", True)
            ],
            "environment": _environment.describe(),
        }
        return states | {RESERVED: about} | {f"{RESERVED}.rank.{r}": v for r, v in enumerate(ranks)}

    def is_replicated(self, name: str) -> bool:
        """Say whether data parallelism would keep an entry the same on all ranks, or shard it."""
        return isinstance(self._root(name), nn.Module | Optimizer)

    def _root(self, name: str) -> object:
        return self.entries[name].root if name in self.entries else None

    def _sample(self, name: str) -> list[torch.Tensor]:
        """Return a few values of each tensor, which show cheaply that ranks are no replicas."""
        tensors = _parameters(root := self._root(name))
        if isinstance(root, Optimizer):
            states = [root.state[parameter] for parameter in tensors if parameter in root.state]
            tensors += [value for _, value in _tree.walk(states) if isinstance(value, torch.Tensor)]
        flat = (tensor.detach().flatten() for tensor in tensors if _is_dense(tensor))
        return [values[:: len(values) // 16 + 1].clone() for values in flat]

    def template(self, saved: Saved, name: str) -> Callable[[Keys], object]:
        """Return a function that finds the run's own tensor for a place in a saved entry."""
        held, layout = self.holdings(), saved.layout
        if name == GRADIENTS:
            return lambda keys: _attributes.gradient_owner(held, keys[0])
        if name not in self.entries:
            return lambda _: None
        found: dict[Keys, object] = {}
        for keys, part in held.parts[name].items():
            if (optimizer := _optimizers.inner(part)) is not None:  # it may have no state yet
                groups = layout["groups"].get(dotted(name, keys)) if layout else None
                planned = _optimizers.planned(optimizer, groups, held.tensors)
                parameters = (parameter for group in planned for parameter in group)
                found |= {(*keys, "state", n): p for n, p in enumerate(parameters)}
        found |= _tree.walk(self.entries[name].read(held.parts[name]))
        tensors = {keys: value for keys, value in found.items() if isinstance(value, torch.Tensor)}

        def find(keys: Keys) -> object:
            plain = tuple(_modules.plain(key) if isinstance(key, str) else key for key in keys)
            outer = (plain[:stop] for stop in range(len(plain), -1, -1))
            return next((tensors[place] for place in outer if place in tensors), None)

        return find

    def restore(
        self, saved: Saved, group: Group, *, reset: Collection[str] = (), forked: bool = False
    ) -> None:
        """Put back all that `saved` has, and the RNG state. It needs no other rank's help.

        Args:
            saved: Is used up. An entry that it lacks keeps its state dict.
            group: The ranks of this run.
            reset: Entries to leave as the script made them.
            forked: Whether another run continues from here, whose script may differ.
        """
        self._check_world_size(saved, group, reset)
        self.load_entries(saved, [name for name in self.entries if name not in reset])
        held, layout, states = self.holdings(reset), saved.layout, saved.states
        for name in BUFFERS, ATTRIBUTES:
            if name != BUFFERS or group.size > 1:
                self._hidden.write(held, cast("States", states.pop(name, {})))
        left = self.holdings(self.entries.keys() - set(reset))
        spared = {id(p) for module in left.modules.values() for p in module.parameters(False)}
        spared |= {id(part) for parts in left.parts.values() for part in parts.values()}
        spared |= set(map(id, left.tensors.values())) - set(map(id, held.tensors.values()))
        if layout is not None:
            edited = _attributes.refrozen(held, layout["start"], self._start)
            _attributes.restore_frozen(held, layout["flags"], edited, spared, forked=forked)
            _attributes.restore_modes(held, layout["start"], layout["flags"], layout["in_step"])
        gradients = cast("dict[str, torch.Tensor]", states.pop(GRADIENTS, {}))
        _attributes.restore_gradients(self.holdings(), gradients, spared, clear=bool(layout))
        _rng.restore(saved.rng)
        if group.rank >= saved.about["world_size"]:  # a new rank gets streams of its own
            _rng.reseed(saved.rng, group.rank)
        if not group.rank and not reset:
            _environment.warn_of_changes(saved.source, saved.about.get("environment", {}))

    def load_entries(self, saved: Saved, names: Collection[str]) -> None:
        """Give some entries their saved values now, ahead of `restore`."""
        layout, tensors = saved.layout, self.holdings().tensors

        def load(name: str, keys: Keys, own: Stateful, state: Any) -> None:
            if isinstance(own, nn.Module):
                _modules.write(own, state)
            elif isinstance(own, Optimizer):
                groups = layout["groups"].get(dotted(name, keys)) if layout else None
                _optimizers.write(own, state, groups, tensors)
            else:
                own.load_state_dict(state)

        # A dict may share memory with a module, and then the module's own values are to win.
        for name in sorted(names, key=lambda name: _tree.is_stateful(self._root(name))):
            if name not in saved.states:
                continue
            moved = layout["moved"].get(name, {}) if layout else {}
            try:
                self.entries[name].write(saved.states.pop(name), moved, partial(load, name))
            except Exception as error:
                raise CheckpointError(
                    f"{saved.source}: state[{name!r}] cannot be restored: {error}\n"
                    "Build it as the saved run did, or choose another directory to start afresh."
                ) from error

    def _check_world_size(self, saved: Saved, group: Group, reset: Collection[str]) -> None:
        size, before = group.size, saved.about["world_size"]
        sharded = [name for name in saved.about.get("sharded", ()) if name not in reset]
        if size != before and sharded:
            raise CheckpointError(
                f"{saved.source}: {sharded} hold the shards of FullyShardedDataParallel on "
                f"{before} ranks, and there are now {size}. Resume on {before}. A run under FSDP2 "
                "(fully_shard) resumes on any number."
            )
        if group.rank:
            return
        harmless = *reset, *saved.about.get("shared", ()), BUFFERS, LAYOUT
        per_rank = [name for name in saved.about["per_rank"] if name not in harmless]
        if size != before and per_rank:
            warnings.warn(
                f"{saved.source}: {per_rank} differed between the {before} saved ranks, and there "
                f"are now {size}. Each rank takes its own, and a new one takes rank 0's.",
                stacklevel=3,
            )
        for name, entry in self.entries.items():
            is_ddp = isinstance(entry.root, nn.parallel.DistributedDataParallel)
            if size == before > 2 and is_ddp and not getattr(entry.root, "find_unused_parameters"):  # noqa: B009
                warnings.warn(
                    f"state[{name!r}]: DDP regroups its gradients after its first step, so on more "
                    "than 2 ranks a resumed run rounds differently. For the same bits, pass it "
                    "find_unused_parameters=True, which keeps the groups.",
                    stacklevel=3,
                )


def _differing(group: Group, values: Callable[[], States]) -> list[str]:
    digests = group.each(lambda: {n: Snapshot({n: v}).digest() for n, v in values().items()})
    return [name for name in digests[0] if len({of_rank.get(name) for of_rank in digests}) > 1]


def _parameters(root: object) -> list[torch.Tensor]:
    if isinstance(root, nn.Module):
        return list(root.parameters())
    return _optimizers.parameters_of(root) if isinstance(root, Optimizer) else []


def _is_dense(tensor: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(tensor):
        return False
    return type(tensor.data) is torch.Tensor and tensor.layout is torch.strided


def _is_flat_sharded(root: object) -> bool:
    """Recognise the parameters of the older FullyShardedDataParallel."""
    return any(getattr(parameter, "_fsdp_flattened", False) for parameter in _parameters(root))
