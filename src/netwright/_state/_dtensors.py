"""Which part of a DTensor this rank holds, and DTensors laid out as the run's own are."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, TypeGuard

import torch

from netwright._private.torch.dtensors import local_box, strided_rows

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class Window(NamedTuple):
    """A box of a tensor, whose rows are `step` apart."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    step: int = 1

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Window":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def ranges(self) -> list[range]:
        axes = zip(self.offsets, self.sizes, [self.step] + [1] * len(self.sizes), strict=False)
        return [range(start, start + size * step, step) for start, size, step in axes]

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[tuple(slice(axis.start, axis.stop, axis.step) for axis in self.ranges)]

    def in_stack(self, layer: int) -> "Window":
        return Window((layer, *self.offsets), (1, *self.sizes))


class Sharding(TypedDict):
    """A DTensor's layout, as a checkpoint has it."""

    mesh: list[int]
    placements: list[str]


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    module = sys.modules.get("torch.distributed.tensor")  # importing it takes long
    return module is not None and isinstance(value, module.DTensor)


def sharding_of(tensor: "DTensor") -> Sharding:
    return {"mesh": [*tensor.device_mesh.shape], "placements": [*map(str, tensor.placements)]}


def window_of(shape: Sequence[int], like: Any, placements: Sequence[Any]) -> Window:
    """Return this rank's part of a tensor that is split so over the mesh of `like`."""
    if tuple(placements) == like.placements and (rows := strided_rows(like)) is not None:
        return Window((rows.start, *[0] * len(shape[1:])), (len(rows), *shape[1:]), rows.step)
    sizes, offsets = local_box(torch.Size(shape), like.device_mesh, placements)
    return Window(tuple(offsets), tuple(sizes))


def layer_of(mesh: Any, placements: Sequence[Any]) -> tuple[int, int]:
    """Number this rank among those that hold the same window, and count them."""
    layer = 0
    count = 1
    for place, size, placement in zip(mesh.get_coordinate(), mesh.shape, placements, strict=True):
        if placement.is_replicate() or placement.is_partial():
            layer = layer * size + place
            count *= size
    return layer, count


def placements_for(shape: Sequence[int], like: "DTensor") -> list[Any]:
    """Split a tensor as `like`, along the axes whose size they share."""
    from torch.distributed.tensor import Replicate

    shared = [axis for axis, size in enumerate(shape[: like.ndim]) if size == like.shape[axis]]
    return [p if getattr(p, "dim", None) in shared else Replicate() for p in like.placements]


def recorded_placements(sharding: Sharding, like: "DTensor") -> list[Any]:
    """Return the placements that `sharding_of` has spelled, for the same mesh."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    known = [Replicate(), *map(Partial, ("sum", "avg", "min", "max", "product"))]
    by_name = {str(p): p for p in (*known, *map(Shard, range(like.ndim)), *like.placements)}
    return [by_name[name] for name in sharding["placements"]]


def joined(
    local: torch.Tensor, shape: Sequence[int], mesh: Any, placements: Sequence[Any]
) -> torch.Tensor:
    """Return the DTensor of which this rank has `local`."""
    from torch.distributed.tensor import DTensor

    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def split_as(like: object, saved: torch.Tensor) -> torch.Tensor:
    """Return a tensor that was saved whole as a DTensor, if the run's own is one."""
    if not is_dtensor(like) or is_dtensor(saved):
        return saved
    placements = placements_for(saved.shape, like)
    local = window_of(saved.shape, like, placements).of(saved)
    local = local.clone(memory_format=torch.contiguous_format)
    return joined(local, saved.shape, like.device_mesh, placements)
