"""DTensors to and from a sharded checkpoint, through `torch.distributed.checkpoint`.

Its planners see only a flat dict of the DTensors, and decide which rank writes or reads which
box. Everything else stays in the archive that is the folder's index, so nothing is pickled and
no key changes its type.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import empty as empty_dtensor
from torch.futures import Future

from netwright._state._entries import dotted
from netwright._state._tree import Keys, substitute, walk
from netwright.archive._internal import Piece, Sharded
from netwright.errors import CheckpointError
from netwright.parallel._internal import Group
from netwright.store._internal import Shards


def set_apart(state: object, name: str, tensors: dict[str, tuple[DTensor, Sharded]]) -> object:
    """Return an entry's state with an empty `Sharded` for each DTensor, noted in `tensors`."""
    new: dict[int, object] = {}
    for keys, tensor in walk(state):
        if isinstance(tensor, DTensor):
            key = dotted(name, keys)
            while key in tensors:
                key += "~"
            new[id(tensor)] = empty = Sharded(
                str(tensor.dtype).removeprefix("torch."), [*tensor.shape], []
            )
            tensors[key] = tensor, empty
    return substitute(state, new)


def deal(tensors: dict[str, tuple[DTensor, Sharded]], file: str, group: Group) -> dict[str, Any]:
    """Return the boxes that this rank writes to `file`. Rank 0's `Sharded` learn their pieces."""
    writer = _Writer(file, {key: sharded for key, (_, sharded) in tensors.items()})
    with _plain_errors():
        dcp.save(
            {key: tensor for key, (tensor, _) in tensors.items()},
            storage_writer=writer,
            planner=dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
            process_group=group.handle,
            no_dist=group.size == 1,
        )
    return writer.boxes


def fill(saved: object, template: Callable[[Keys], object], folder: str) -> object:
    """Return an entry's saved state with a tensor for each `Sharded`, laid out as this run's."""
    wanted = {
        str(number): (_empty(sharded, template(keys)), sharded)
        for number, (keys, sharded) in enumerate(walk(saved, lambda _, v: isinstance(v, Sharded)))
        if isinstance(sharded, Sharded)
    }
    filled = substitute(saved, {id(sharded): tensor for tensor, sharded in wanted.values()})
    if wanted:
        with Shards(folder) as shards, _plain_errors():
            dcp.load(
                {key: tensor for key, (tensor, _) in wanted.items()},
                storage_reader=_Reader(shards, {key: s for key, (_, s) in wanted.items()}),
                planner=dcp.DefaultLoadPlanner(False, False),
                no_dist=True,
            )
    return filled


def _empty(sharded: Sharded, like: object) -> torch.Tensor:
    dtype = getattr(torch, sharded.dtype)
    if not isinstance(like, DTensor):
        return torch.empty(sharded.shape, dtype=dtype, device="cpu")
    placements = [
        Replicate()
        if isinstance(p, Shard) and sharded.shape[p.dim : p.dim + 1] != [like.shape[p.dim]]
        else p
        for p in like.placements
    ]
    return empty_dtensor(
        sharded.shape, dtype=dtype, device_mesh=like.device_mesh, placements=placements
    )


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as wrapped:
        raise next(iter(wrapped.failures.values()))[0] from None


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


class _Storage:
    """The steps of the protocol that leave everything as it is."""

    def reset(self, checkpoint_id: Any = None) -> None:
        raise CheckpointError("This storage is tied to one checkpoint.")

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class _Writer(_Storage, dcp.StorageWriter):
    """Collects this rank's boxes, which the Checkpointer writes in the background."""

    def __init__(self, file: str, sharded: dict[str, Sharded]) -> None:
        self._file, self._sharded = file, sharded
        self.boxes: dict[str, Any] = {}

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Nothing is opened here."""

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        results = []
        for item in plan.items:
            box: Any = planner.resolve_data(item)
            offsets = list(item.index.offset or ())
            if box.numel():
                key = f"{item.index.fqn}@{','.join(map(str, offsets))}"
                self.boxes[key] = box.detach()
                piece = Piece(self._file, key, offsets, list(box.shape))
                results.append(WriteResult(item.index, box.nbytes, piece))
        return _done(results)

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        for of_rank in results:
            for result in of_rank:
                self._sharded[result.index.fqn].pieces.append(result.storage_data)


class _Reader(_Storage, dcp.StorageReader):
    def __init__(self, shards: Shards, sharded: dict[str, Sharded]) -> None:
        self._shards, self._sharded = shards, sharded

    def set_up_storage_reader(self, metadata: dcp.Metadata, *args: Any, **kwargs: Any) -> None:
        """Each shard is opened when it is first read."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return dcp.Metadata(
            {
                key: dcp.TensorStorageMetadata(
                    TensorProperties(getattr(torch, sharded.dtype)),
                    torch.Size(sharded.shape),
                    [
                        dcp.ChunkStorageMetadata(torch.Size(piece.offsets), torch.Size(piece.sizes))
                        for piece in sharded.pieces
                    ],
                )
                for key, sharded in self._sharded.items()
            }
        )

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            piece = self._sharded[item.storage_index.fqn].pieces[item.storage_index.index or 0]
            target = planner.resolve_tensor(item)
            if list(item.lengths) == piece.sizes and self._shards.read_into(piece, target):
                continue
            box = self._shards.read(piece, mmap=True)
            for axis, window in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
                box = box.narrow(axis, *window)
            target.copy_(box)
        return _done(None)
