"""The local parts and placements of DTensors."""

import functools
from typing import Any, NoReturn, cast

import torch
import torch.distributed as dist

from netwright.errors import ArgumentError

NAMES = [
    "torch.distributed.tensor._utils:compute_local_shape_and_global_offset",
    "torch.distributed.tensor:DTensor._local_tensor",
    "torch.distributed.tensor:DTensor._spec",
    "torch.distributed.tensor.placement_types:_StridedShard._split_tensor",
]


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a DTensor, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def local_box(shape: torch.Size, mesh: Any, placements: Any) -> tuple[Any, Any]:
    """Return the sizes and offsets of this rank's part of a DTensor."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(shape, mesh, placements)


def sharded_like(local: torch.Tensor, like: Any) -> torch.Tensor:
    """Return a DTensor laid out as `like`, of which this rank has `local`, which may be sparse."""
    plain, sparse = _dtensor_classes()
    if not local.is_sparse:
        return cast(torch.Tensor, plain(local, like._spec, requires_grad=False))
    # Made around a sparse tensor, it would claim to be sparse, and autograd would look inside.
    tensor = sparse(like._local_tensor.detach(), like._spec, requires_grad=False)
    tensor._local_tensor = local
    return cast(torch.Tensor, tensor)


def forbid_norms(gradient: torch.Tensor | None) -> None:
    """Have PyTorch's norms refuse a dense DTensor, since they round by how it is split."""
    if type(gradient) is _dtensor_classes()[0] and dist.get_world_size() > 1:
        gradient.__class__ = _gradient_class()


@functools.cache
def _gradient_class() -> Any:
    from torch.distributed.tensor import DTensor

    norms = torch.ops.aten.linalg_vector_norm, torch.ops.aten._foreach_norm

    class AveragedGradient(DTensor):
        __slots__ = ()

        @classmethod
        def __torch_dispatch__(cls, func: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
            if func.overloadpacket in norms:
                raise ArgumentError(
                    "PyTorch's norm of a sharded gradient depends on the number of ranks. After "
                    "nw.accumulate, clip with nw.clip_grad_norm_. To only read a norm, pass that "
                    "max_norm=math.inf, or take it of grad.full_tensor()."
                )
            return super().__torch_dispatch__(func, *args, **kwargs)  # type: ignore[no-untyped-call]

    return AveragedGradient


@functools.cache
def _dtensor_classes() -> tuple[Any, Any]:
    from torch.distributed.tensor import DTensor

    class SparseDTensor(DTensor):
        """PyTorch's own methods fail where the local tensor is sparse."""

        is_sparse = True

        def _values(self) -> torch.Tensor:  # a GradScaler then looks for infs on all ranks
            return sharded_like(self._local_tensor._values(), self)

        def coalesce(self) -> NoReturn:
            raise ArgumentError(
                "PyTorch's sparse optimizers cannot update a sharded table. Use SparseAdam or "
                "SparseAdagrad from nw.embedding."
            )

        def to_local(self, **_: Any) -> torch.Tensor:
            return self._local_tensor

        def full_tensor(self, **_: Any) -> torch.Tensor:
            return cast(DTensor, sharded_like(self._local_tensor.to_dense(), self)).full_tensor()

    return DTensor, SparseDTensor


def strided_rows(tensor: Any) -> range | None:
    """Return the rows that this rank holds of a DTensor that `round_robin` splits, else None."""
    from torch.distributed.tensor.placement_types import _StridedShard

    placement, *others = tensor.placements
    if others or not isinstance(placement, _StridedShard) or placement.dim:
        return None
    size = tensor.shape[0]
    period = -(-size // int(placement.split_factor))
    rank = tensor.device_mesh.get_local_rank()
    if period > tensor.device_mesh.size():
        return None
    return range(rank, size if rank < period else rank, period)


def round_robin(size: int, ranks: int) -> Any:
    """Return the placement that deals `size` rows to the ranks in turn."""
    return _round_robin_class()(0, split_factor=-(-size // ranks))


@functools.cache
def _round_robin_class() -> Any:
    from torch.distributed.tensor.placement_types import _StridedShard

    class RoundRobin(_StridedShard):
        """Splits as PyTorch's does, which makes a tensor of each row on the way."""

        def _split_tensor(self, tensor: torch.Tensor, num_chunks: int, **options: bool) -> Any:
            period = -(-len(tensor) // int(self.split_factor))
            if self.dim or period > num_chunks or options.get("with_padding", True):
                return super()._split_tensor(tensor, num_chunks, **options)
            ends = [None] * period + [0] * (num_chunks - period)
            return [tensor[rank:end:period].contiguous() for rank, end in enumerate(ends)], []

        def __reduce__(self) -> tuple[Any, ...]:
            return functools.partial(_StridedShard, split_factor=self.split_factor), (self.dim,)

    return RoundRobin
