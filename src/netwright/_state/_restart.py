"""One restore: how the script and the number of ranks differ from the saved run's, and who wins."""

import enum
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field

from torch import nn
from torch.optim import Optimizer

from netwright._private.torch.modules import buffer_slots
from netwright._state import _tree
from netwright._state._changes import FROZEN, OF_THE_RANK, Change
from netwright._state._inventory import Inventory, package_of
from netwright._state._saved import ATTRIBUTES, OPTIMIZERS, Saved
from netwright._state._tree import Keys
from netwright.errors import CheckpointError
from netwright.parallel._internal import rank, world_size

_MOST_SHOWN = 8


class Tie(enum.IntEnum):
    """How closely what differed among the ranks is tied to their number."""

    NONE = 0  # it is merged, or split anew
    BUFFERS = 1  # each rank goes on with its own, and those of lost ranks are kept
    DATA = 2  # the same, with a warning
    OBJECTS = 3  # the same if the user says so
    WEIGHTS = 4


@dataclass
class Restart:
    """What a restore goes by.

    Attributes:
        saved: The checkpoint.
        amend: The entries whose settings are the script's.
        exact: Whether what cannot be the same is refused.
        forked: Whether another run continues from here.
        changes: The settings that the script builds otherwise.
        draws_alike: Whether the script has drawn the same random numbers as the saved one.
        spared: The ids of the tensors that stay as the script made them.
    """

    saved: Saved
    amend: Collection[str] = ()
    exact: bool = True
    forked: bool = False
    changes: list[Change] = field(default_factory=list)
    draws_alike: bool = False
    spared: Collection[int] = ()

    @property
    def is_resized(self) -> bool:
        return self.saved.about["world_size"] != world_size()

    @property
    def is_new_rank(self) -> bool:
        return rank() >= self.saved.about["world_size"]

    def refusal(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.saved.source}: {cause}")

    def changes_at(self, place: str) -> dict[str, Change]:
        return {change.key: change for change in self.changes if change.place == place}

    def script_wins(self, change: Change) -> bool:
        if change.subject.entry in self.amend:
            return True
        if change.stored is None:
            return self.forked and change.key.endswith(FROZEN)
        if OF_THE_RANK.match(str(change.key)):
            return self.is_resized or change.key != "rank"  # which may be an adapter's
        # A scheduler that is not torch's lists the learning rates of its optimizer.
        optimizer = getattr(change.subject.object, "optimizer", None)
        rates = (c for c in self.changes if c.subject.object is optimizer and c.key[:3] == "lr ")
        return isinstance(change.built, list) and any(rates)

    def check_settings(self) -> None:
        """Refuse what the script has changed and not amended. Warn where that is in doubt."""
        lost = [c for c in self.changes if not (self.script_wins(c) or c.is_expected)]
        lost = [change for change in lost if self.exact or change.stored is None]
        if refused := [change for change in lost if change.is_edit]:
            is_plain = all(change.stored for change in refused)
            other_way = " exact=False restores the saved ones." if is_plain else ""
            raise self.refusal(f"{self._describe(refused, 'Build it as before, or')}{other_way}")
        if lost:
            message = self._describe(lost, "The saved values are restored. If you changed them,")
            warnings.warn(f"{self.saved.source}: {message}", stacklevel=2)

    def _describe(self, changes: list[Change], way_on: str) -> str:
        replaced = {change.place for change in changes if change.key == "class"}
        shown = [c for c in changes if c.key == "class" or c.place not in replaced]
        lines = "".join(f"  {change}\n" for change in shown[:_MOST_SHOWN])
        lines += f"  and {len(shown) - _MOST_SHOWN} more\n" if len(shown) > _MOST_SHOWN else ""
        names = sorted({change.subject.entry for change in changes} | {*self.amend})
        return (
            f"the script builds its state otherwise than the saved run did.\n{lines}"
            f"{way_on} pass amend={names} to go on with the new settings."
        )

    def check_ranks(self, ties: dict[str, Tie]) -> None:
        before = self.saved.about["world_size"]
        flat = [name for name in self.saved.about.get("sharded", ()) if name in self.saved.states]
        if self.is_resized and flat:
            raise self.refusal(
                f"{flat} hold the shards of FullyShardedDataParallel on {before} ranks, and there "
                f"are now {world_size()}. Resume on {before}. A run under FSDP2 (fully_shard) "
                "resumes on any number."
            )

        def tied(tie: Tie) -> list[str]:
            return [name for name in ties if ties[name] == tie]

        cause = f"differed among the {before} saved ranks, and there are now {world_size()}."
        if (names := tied(Tie.WEIGHTS)) and (self.exact or not self.forked):
            raise self.refusal(
                f"the weights or optimizer state of {names} {cause} Resume on {before}, or fork "
                "with start_from and reset them. Only DTensors can be split anew."
            )
        names = [name for name in tied(Tie.OBJECTS) if name not in self.amend]
        if names and self.exact:
            raise self.refusal(
                f"{names} {cause} Resume on {before}, or pass amend={names}: each rank then takes "
                "its own, and a new one rank 0's."
            )
        if (names := tied(Tie.DATA)) and not rank():
            warnings.warn(
                f"{self.saved.source}: {names} {cause} Each rank takes its own, and a new one "
                "takes rank 0's. What a lost rank held stays in the checkpoints.",
                stacklevel=3,
            )


def ties(saved: Saved, held: Inventory) -> dict[str, Tie]:
    """Judge each entry that differed among the saved ranks, if their number is another now."""
    found = dict.fromkeys(saved.ranks, Tie.NONE)
    buffers = {f"{n}.{key}" for n, module in held.modules.items() for key in buffer_slots(module)}
    for path in saved.differing:
        name = str(path[0])
        if name in found and name not in saved.about.get("shared", ()):
            found[name] = max(found[name], _tie(path, held.by_path, buffers))
    return found


def _tie(path: Keys, parts: dict[Keys, object], buffers: Collection[str]) -> Tie:
    if path[:1] not in parts:
        return {ATTRIBUTES: Tie.BUFFERS, OPTIMIZERS: Tie.WEIGHTS}.get(str(path[0]), Tie.NONE)
    depth = max(stop for stop in range(1, len(path) + 1) if path[:stop] in parts)
    part = parts[path[:depth]]
    inside = path[depth:]
    if hasattr(part, "_resume") or not getattr(part, "_state_is_per_rank", True):
        return Tie.NONE
    if isinstance(part, nn.Module):
        name = _tree.dotted(*path[: depth + 1])
        is_buffer = not inside or name in buffers or name.endswith("_extra_state")
        return Tie.BUFFERS if is_buffer else Tie.WEIGHTS
    if isinstance(part, Optimizer | nn.Parameter):
        return Tie.WEIGHTS
    if _tree.is_generator(part):
        return Tie.BUFFERS
    is_users = _tree.is_stateful(part) and package_of(type(part)) != "netwright"
    return Tie.OBJECTS if is_users else Tie.DATA
