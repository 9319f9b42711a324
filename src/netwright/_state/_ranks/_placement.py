"""Find out which rank owns each leaf of the state, so that equal bytes are stored once.

A leaf is replicated if its digest is the same on all ranks. It is sharded if it is a DTensor, and
else it is per rank. A rank's state names each tensor that it has in common with rank 0 by
`(SAME, *keys)`.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from netwright._private.torch.dtensors import local_of
from netwright._state import _dtensors, _tree
from netwright._state._digest import digest, form_of
from netwright._state._dtensors import Sharding, Window
from netwright._state._entries import States, is_reserved
from netwright._state._tree import Keys
from netwright.parallel._internal import Group

SAME = "netwright.same"
PER_RANK = "per rank"
_LARGE = 1 << 20  # bytes, from which a rank's own tensor goes into a file of its own

# Makes what stands for a tensor in pieces, of its dtype, its shape, and each piece's rank and key.
Splitter = Callable[[str, list[int], list[tuple[int, str, Window]]], object]


@dataclass
class Parts:
    """One rank's share of a checkpoint.

    Attributes:
        states: Its entries, with stand-ins for the tensors that are stored elsewhere.
        has_files: Whether each rank writes a file of its own.
        boxes: The tensors for that file.
        presumed: Tensors that were taken to be the same on all ranks that have their key.
        placement: Each leaf that is not replicated, by its entry's name and the keys to it.
        unusual: What is in pieces that are not simply a DTensor's windows: a tensor of this
            rank's own, or a DTensor with a layer for each of the ranks that hold one window.
    """

    states: States
    has_files: bool = False
    boxes: dict[str, torch.Tensor] = field(default_factory=dict)
    presumed: dict[tuple[Keys, Window | None], torch.Tensor] = field(default_factory=dict)
    placement: dict[Keys, Sharding | str] = field(default_factory=dict)
    unusual: dict[Keys, Sharding | str] = field(default_factory=dict)


class _Leaf(NamedTuple):
    """What a rank holds in one place. A container counts for its keys and plain values."""

    digest: str | None
    form: str = ""
    window: Window | None = None
    is_large: bool = False


def place(
    states: States,
    group: Group,
    split: Splitter | None,
    united: Collection[Keys],
    was_alike: dict[Keys, bool],
) -> Parts:
    """Divide the state among the ranks, in one collective.

    Args:
        states: This rank's.
        group: The ranks, which all make this call.
        split: If there is one, ranks may write files of their own.
        united: Dicts of which each rank has other keys, and that are to be stored as one.
        was_alike: Whether the ranks have always agreed on a leaf, which this updates. Large
            tensors on which they have are not compared, and the caller must do so later.
    """
    parts = Parts(states)
    if not torch.distributed.is_initialized():
        return parts
    nodes = {(n, *keys): value for n, state in states.items() for keys, value in _tree.walk(state)}

    def describe(path: Keys, value: Any) -> _Leaf:
        if not isinstance(value, torch.Tensor):
            return _Leaf(_shallow_digest(value) if group.size > 1 else None)
        local = local_of(value)
        is_large = local.layout is torch.strided and local.nbytes >= _LARGE
        leaf = _Leaf(None, form_of(value), None, is_large)
        is_alone = group.size == 1
        if _dtensors.is_dtensor(value):
            window = _dtensors.window_of(value.shape, value, value.placements)
            leaf = leaf._replace(form=f"{leaf.form} {_dtensors.sharding_of(value)}", window=window)
            copies = _dtensors.layer_of(value.device_mesh, value.placements)[1]
            is_alone = copies == 1 and value.device_mesh.size() == group.size
        if is_alone:
            return leaf
        if is_large and was_alike.get(path) and _is_whole_storage(local):
            parts.presumed[path, leaf.window] = local
            return leaf
        return leaf._replace(digest=digest(value))

    found = group.each(lambda: {path: describe(path, node) for path, node in nodes.items()})
    new: dict[object, dict[int, object]] = {name: {} for name in states}
    names: Counter[str] = Counter()
    for path in dict.fromkeys(path for leaves in found for path in leaves):
        names[name := _tree.dotted(*path)] += 1
        key = name + "~" * (names[name] - 1)
        spot = _Spot(path, key, [leaves.get(path) for leaves in found], group.rank, parts)
        parts.has_files |= split is not None and spot.needs_files()
        if not spot.is_alike:
            parts.placement[path] = PER_RANK
        if (stand_in := spot.stand_in(nodes.get(path), split)) is not None:
            new[path[0]][id(nodes[path])] = stand_in
        if not is_reserved(str(path[0])):  # gradients agree at some steps only
            was_alike[path] = spot.is_alike and was_alike.get(path, True)
        if not spot.is_alike and any(path[: len(keys)] == keys for keys in united):
            del parts.placement[path]
    parts.states = {name: _tree.substitute(state, new[name]) for name, state in states.items()}
    return parts


@dataclass
class _Spot:
    """One place in the state, and what each rank holds there: a `_Leaf`, or None."""

    path: Keys
    key: str  # in the ranks' own files
    leaves: list[Any]
    rank: int
    parts: Parts

    @cached_property
    def is_alike(self) -> bool:
        distinct = set(self.leaves)
        return (
            None not in distinct
            and len({leaf.form for leaf in distinct}) == 1
            and len({leaf.window for leaf in distinct}) == len(distinct)
        )

    def needs_files(self) -> bool:
        held = filter(None, self.leaves)
        return any(leaf.window or (leaf.is_large and leaf != self.leaves[0]) for leaf in held)

    def stand_in(self, value: object, split: Splitter | None) -> object:
        """Return what replaces this rank's value, if anything does."""
        if not isinstance(value, torch.Tensor):
            return None
        if _dtensors.is_dtensor(value):
            return None if split is None else self._sharded(value, split)
        owner = self.leaves.index(leaf := self.leaves[self.rank])
        if not owner:
            return self._same() if self.rank else None
        if split is not None and leaf.is_large:
            self.parts.unusual[self.path] = PER_RANK
            return self._pieces(value, [*value.shape], {owner: Window.whole(value.shape)}, split)
        is_view = value.layout is torch.strided and not _is_whole_storage(value)
        return value.detach().clone() if is_view else None  # or all its storage would be sent

    def _sharded(self, value: Any, split: Splitter) -> object:
        mesh = value.device_mesh
        peers = range(len(self.leaves)) if self.is_alike else mesh.mesh.flatten().tolist()
        held = {rank: self.leaves[rank] for rank in peers if all(self.leaves[rank].window.sizes)}
        owners = {leaf: rank for rank, leaf in reversed(held.items())}
        windows = {rank: leaf.window for leaf, rank in reversed(owners.items())}
        shape = [*value.shape]
        sharding = _dtensors.sharding_of(value)
        is_partial = any(placement.is_partial() for placement in value.placements)
        is_common = mesh.size() == len(self.leaves) or (self.is_alike and not is_partial)
        if is_partial or len(set(windows.values())) < len(windows):
            layers: Counter[Window] = Counter()
            windows = {}
            for rank in filter(held.__contains__, mesh.mesh.flatten().tolist()):
                window = held[rank].window
                windows[rank] = window.in_stack(layers[window])
                layers[window] += 1
            shape.insert(0, _dtensors.layer_of(mesh, value.placements)[1])
            self.parts.unusual[self.path] = sharding
        if is_common and (self.is_alike or is_partial):
            self.parts.placement[self.path] = sharding
        elif not is_common:
            self.parts.placement[self.path] = PER_RANK
        stand_in = self._pieces(local_of(value), shape, windows, split)
        return self._same() if is_common and self.rank else stand_in

    def _pieces(
        self, local: torch.Tensor, shape: list[int], windows: dict[int, Window], split: Splitter
    ) -> object:
        if self.rank in windows:
            self.parts.boxes[self.key] = local.detach().view(windows[self.rank].sizes)
        pieces = [(rank, self.key, window) for rank, window in windows.items()]
        return split(str(local.dtype).removeprefix("torch."), shape, pieces)

    def _same(self) -> Keys:
        return (SAME, *self.path[1:])


def _is_whole_storage(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _shallow_digest(value: object) -> str:
    if isinstance(value, set | frozenset):  # whose order depends on the process
        return digest(sorted(map(digest, value)))
    items = [(k, v if type(v) in _tree.SCALARS else ...) for k, v in _tree.children(value)]
    return digest(items or value)
