"""Make tensors of what was stored in pieces. A rank reads only the windows that it holds."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from netwright._private.torch.dtensors import local_of
from netwright._state import _dtensors, _tree
from netwright._state._digest import form_of
from netwright._state._dtensors import Sharding, Window
from netwright._state._inventory import Inventory
from netwright._state._objects import _modules, _optimizers
from netwright._state._ranks._placement import PER_RANK
from netwright._state._saved import GRADIENTS, Saved
from netwright._state._tree import Keys

# Fills a tensor with a window of one that lies in pieces, and that has a `dtype` and a `shape`.
Fetch = Callable[[Any, Window, torch.Tensor], None]

_LARGEST_COPIED = 8 << 20  # bytes


class Assembly:
    """Lays each tensor out as the run's own tensor in the same place, or as its parameter."""

    def __init__(self, saved: Saved, held: Inventory, kind: type, fetch: Fetch) -> None:
        self._saved = saved
        self._held = held
        self._kind = kind
        self._fetch = fetch
        self._others: set[Keys] = set()  # optimizer state that ZeRO keeps on other ranks
        self._parameters = dict(self._parameters_by_place())

    def filled(self, name: str, state: object, own: Callable[[], object] | None) -> object:
        """Return an entry's state with tensors. Without the run's `own` state, they are whole."""
        nodes = _tree.walk(state, lambda _, value: isinstance(value, self._kind))
        pieces = {(name, *keys): node for keys, node in nodes if isinstance(node, self._kind)}
        if not pieces:
            return state
        tensors: dict[Keys, object] = {}
        if own is not None:
            found = ((keys, value) for keys, value in _tree.walk(own()) if torch.is_tensor(value))
            tensors = self._parameters | {(name, *keys): value for keys, value in found}
        new = {id(node): self._tensor(path, node, tensors) for path, node in pieces.items()}
        return _tree.substitute(state, new)

    def _parameters_by_place(self) -> Iterator[tuple[Keys, object]]:
        held = self._held
        yield from (((GRADIENTS, f"{name}.grad"), t) for name, t in held.tensors.items())
        for place, optimizer in held.optimizers.items():
            rows = _optimizers.members(optimizer, self._saved.groups(place), held.tensors)
            share = _optimizers.share_of(optimizer)
            own = {*map(id, _optimizers.parameters_of(share or optimizer))}
            for number, parameter in enumerate(p for row in rows for p in row):
                path = *held.path_of[place], "state", number
                yield path, parameter
                if share is not None and id(parameter) not in own:
                    self._others.add(path)

    def _tensor(self, path: Any, pieces: Any, tensors: Mapping[Keys, object]) -> torch.Tensor:
        plain = tuple(map(_modules.plain, path))
        outer = [plain[:stop] for stop in range(len(path), 0, -1)]
        if not self._others.isdisjoint(outer):
            return torch.empty(0)
        how = self._saved.unusual.get(path)
        shape = pieces.shape[isinstance(how, dict) :]
        like = next((tensors[place] for place in outer if place in tensors), None)
        if like is None and tensors:  # such as an average that is made at the first step
            like = next((t for t in self._held.tensors.values() if _has_shape(t, shape)), None)
        if isinstance(how, dict):
            return self._unstacked(pieces, how, like)
        if how == PER_RANK or not _dtensors.is_dtensor(like):
            whole = self._read(pieces, Window.whole(shape))
            return whole.to(like.device) if isinstance(like, torch.Tensor) else whole
        placements = _dtensors.placements_for(shape, like)
        window = _dtensors.window_of(shape, like, placements)
        if path in tensors and self._is_read_in_place(path, like, pieces):
            self._fetch(pieces, window, local_of(like).detach())
            return like
        local = self._read(pieces, window)
        return _dtensors.joined(local, shape, like.device_mesh, placements)

    def _is_read_in_place(self, path: Keys, own: Any, pieces: Any) -> bool:
        """A large shard gets no second copy. After damage, the next checkpoint overwrites it."""
        root = self._held.by_path.get(path[:1])
        fits = form_of(own) == f"{pieces.dtype} {[*pieces.shape]}"
        is_large = local_of(own).nbytes >= _LARGEST_COPIED
        return fits and is_large and isinstance(root, torch.nn.Module | torch.optim.Optimizer)

    def _unstacked(self, pieces: Any, sharding: Sharding, like: Any) -> torch.Tensor:
        """Give each rank its own layer. On another mesh, reduce the layers as DTensor would."""
        shape = pieces.shape[1:]
        if _dtensors.is_dtensor(like) and [*like.device_mesh.shape] == sharding["mesh"]:
            placements = _dtensors.recorded_placements(sharding, like)
            layer, _ = _dtensors.layer_of(like.device_mesh, placements)
            local = self._read(pieces, _dtensors.window_of(shape, like, placements).in_stack(layer))
            return _dtensors.joined(local[0], shape, like.device_mesh, placements)
        axes = zip(sharding["mesh"], sharding["placements"], strict=True)
        summed = math.prod(size for size, placement in axes if placement == "P(sum)")
        total = self._read(pieces, Window.whole(pieces.shape)).sum(0) / (pieces.shape[0] // summed)
        return _dtensors.split_as(like, total)

    def _read(self, pieces: Any, window: Window) -> torch.Tensor:
        tensor = torch.empty(window.sizes, dtype=getattr(torch, pieces.dtype), device="cpu")
        if tensor.numel():
            self._fetch(pieces, window, tensor)
        return tensor


def _has_shape(tensor: torch.Tensor, shape: list[int]) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and [*tensor.shape] == [*shape]
