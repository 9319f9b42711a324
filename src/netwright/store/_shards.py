"""The other files in a checkpoint's folder: the ranks' shards, and what a framework wrote.

The folder's index is an archive of the whole state, in which a `Sharded` stands for each tensor
that lies in those files. Files that are no archives have their digests in the index's header.
"""

import math
import os
import tempfile
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from netwright._extras import needs_extra
from netwright._io.files import EmptyFileError, is_temporary, local, sync_file, sync_folder
from netwright._io.kinds import TRAINER_INDEX
from netwright._io.readers import open_file, read_range
from netwright._io.storage import DamageError, join
from netwright.archive._internal import Inspector, Options, Piece, Sharded
from netwright.errors import MissingFileError
from netwright.store._chains._chain import Chain
from netwright.store._chains._link import BASE, SHARD

if TYPE_CHECKING:
    from torch import Tensor

_LARGE = 1 << 20  # bytes


def seal(folder: str) -> dict[str, str]:
    """Make the files that a framework wrote in a folder durable, and return their digests."""
    digests = {}
    with local(folder, "written"):
        for path in sorted(Path(folder).rglob("*")):
            name = path.relative_to(folder).as_posix()
            is_ours = name == TRAINER_INDEX or BASE.fullmatch(name) or SHARD.fullmatch(name)
            if path.is_dir():
                sync_folder(path)
            elif not (is_ours or is_temporary(name)):
                sync_file(path)
                digests[name] = _digest(str(path))
        sync_folder(Path(folder).parent)
    return digests


def _digest(path: str) -> str:
    digest = xxhash.xxh3_64()
    with closing(open_file(path)) as file:
        for start in range(0, file.size, file.step):
            digest.update(read_range(file, start, start + file.step))
    return digest.hexdigest()


class Part(Inspector):
    """One file of a checkpoint: its table, and in `chain` its bytes."""

    def __init__(self, chain: Chain, merge: Callable[[Sharded], object] | None = None) -> None:
        super().__init__(chain, merge)
        self.chain = chain

    @cached_property
    def items(self) -> dict[Hashable, Any]:
        return self.mapping(self.root) or {}


class Shards(ExitStack):
    """Reads from the files of a folder, and opens each once.

    Args:
        folder: The checkpoint.
        digests: What `seal` gave for it. A file is compared before it is first read.
    """

    def __init__(self, folder: str, digests: dict[str, str]) -> None:
        super().__init__()
        self._folder = folder
        self._unchecked = digests
        self._files: dict[str, Part] = {}
        self._lazy: dict[str, tuple[Part, Any]] = {}  # what the pieces of stand-ins are

    def check(self, file: str | None = None) -> None:
        """Compare one of the framework's files with its digest, or all of them."""
        for name in [*self._unchecked] if file is None else self._unchecked.keys() & {file}:
            path = join(self._folder, name)
            found = None
            with suppress(MissingFileError):
                found = None if os.path.isabs(name) or ".." in Path(name).parts else _digest(path)
            if found != self._unchecked[name]:
                cause = "is missing" if found is None else "does not match its checksum"
                raise DamageError(
                    f"{self._folder} is damaged: {name} {cause}. Restore it from another copy.",
                    path,
                )
            del self._unchecked[name]

    def open(self, file: str) -> Part:
        if file not in self._files:
            path = join(self._folder, file)
            try:
                self._files[file] = Part(self.enter_context(Chain(path)))
            except (MissingFileError, EmptyFileError):
                raise DamageError(
                    f"{self._folder} is damaged: {file} is missing or empty. Copy all of it.", path
                ) from None
        return self._files[file]

    def stand_ins(self, part: Part, item: Any) -> dict[int, Sharded]:
        """Return, by node, a `Sharded` for each large tensor in nested dicts of the index."""
        found = {}
        seen = set()
        queue = [item]
        for item in queue:
            if type(item) is not list or item[0] in seen:
                continue
            seen.add(item[0])
            queue += (part.mapping(item) or {}).values()
            is_plain = part.type_of(item) == "torch.Tensor" and part.plain_entry(item) is not None
            if is_plain and (facts := part.facts(item))["bytes"] >= _LARGE:
                shape = facts["shape"]
                piece = Piece("", str(item), [0] * len(shape), shape)
                self._lazy[piece.key] = part, item
                found[item[0]] = Sharded(facts["dtype"], shape, [piece])
        return found

    def find(self, piece: Piece, dtype: str) -> tuple[Part, Any]:
        """Return a piece's file and its item there, checked to be a tensor of its sizes."""
        if not piece.file:
            return self._lazy[piece.key]
        part = self.open(piece.file)
        item = part.items.get(piece.key)
        facts = part.facts(item) if part.children(item) is None else {}
        if "entry" not in facts or (facts["dtype"], facts["shape"]) != (dtype, piece.sizes):
            raise part.malformed(f"{piece.key!r} is not the piece that the index lists")
        return part, item

    def fill(
        self,
        target: "Tensor | np.ndarray",
        sharded: Sharded,
        ranges: Sequence[range] | None = None,
        *,
        verify: bool = True,
    ) -> None:
        """Read a part of a tensor, a few megabytes at a time, from only the pieces that have it.

        Args:
            target: Has the tensor's dtype, and the lengths of `ranges`.
            sharded: The tensor.
            ranges: The indices to read on each axis. By default, all.
            verify: Whether to compare the files that a framework wrote with their digests.
        """
        ranges = [*map(range, sharded.shape)] if ranges is None else [*ranges]
        if not all(ranges):
            return
        if not isinstance(target, np.ndarray):
            import torch

            is_dense = target.is_cpu and target.is_contiguous()
            staged = (
                target if is_dense else torch.empty(target.shape, dtype=target.dtype, device="cpu")
            )
            raw = np.from_dlpack(staged.detach().reshape(-1).view(torch.uint8))
            self.fill(raw, sharded, ranges, verify=verify)
            if not is_dense:
                target.detach().copy_(staged)
            return
        opaque = f"V{sharded.numpy_dtype.itemsize}"
        array = target.reshape(-1).view(opaque).reshape([*map(len, ranges)])
        for piece in sharded.pieces:
            if not all(map(_common, ranges, piece.ranges)):
                continue
            if verify:
                self.check(piece.file)
            part, item = self.find(piece, sharded.dtype)
            entry = part.plain_entry(item)
            if entry is not None and piece.ranges == ranges:
                part.chain.read({entry: array.reshape(-1).view(np.uint8).data}, verify=verify)
            elif entry is None:
                _copy(array, ranges, np.asarray(part.data(item)).view(opaque), piece.ranges)
            else:
                _copy_rows(array, ranges, piece, part.chain, entry)

    def merge(self, sharded: Sharded, options: Options) -> Any:
        """Return a whole tensor or array. With `mmap`, a temporary file holds it."""
        for piece in sharded.pieces:  # before memory is taken for what the index claims
            self.find(piece, sharded.dtype)
        size = math.prod(sharded.shape) * sharded.numpy_dtype.itemsize
        is_mapped = options.mmap and size > 0
        if options.as_numpy:
            raw = self._mapped(sharded, size, options) if is_mapped else np.empty(size, np.uint8)
            whole: Any = raw.view(sharded.numpy_dtype).reshape(sharded.shape)
        else:
            with needs_extra("Loading torch tensors without framework='numpy'"):
                import torch
            dtype = getattr(torch, sharded.dtype)
            if is_mapped:
                whole = torch.from_numpy(self._mapped(sharded, size, options)).view(dtype)
            else:
                whole = torch.empty(sharded.shape, dtype=dtype, device="cpu")
            device = options.device if isinstance(options.device, str) else "cpu"
            whole = whole.reshape(sharded.shape).to(device)
        if not is_mapped:
            self.fill(whole, sharded, verify=options.verify)
        return whole

    def _mapped(self, sharded: Sharded, size: int, options: Options) -> np.ndarray:
        with local(tempfile.gettempdir(), "written"), tempfile.TemporaryFile() as file:
            self.fill(np.memmap(file, np.uint8, "w+", shape=size), sharded, verify=options.verify)
            return np.asarray(np.memmap(file, np.uint8, "c"))  # none of it is resident now


def _copy_rows(
    array: np.ndarray, ranges: list[range], piece: Piece, chain: Chain, entry: int
) -> None:
    rows, *others = piece.ranges
    row = np.dtype((array.dtype, (*piece.sizes[1:],)))
    for window in chain.windows(entry, row.itemsize):
        slab = np.frombuffer(window, row)
        _copy(array, ranges, slab, [rows[: len(slab)], *others])
        rows = rows[len(slab) :]


def _copy(target: np.ndarray, to: list[range], source: np.ndarray, of: list[range]) -> None:
    """Copy the elements that two parts of a tensor have in common."""
    common = [*map(_common, to, of)]
    if all(common):
        target[tuple(map(_slice, to, common))] = source[tuple(map(_slice, of, common))]


def _common(a: range, b: range) -> range:
    step = math.lcm(a.step, b.step)
    later = b[max(0, -((b.start - a.start) // b.step)) :]
    start = next((index for index in later[: step // b.step] if index in a), a.stop)
    return range(start, min(a.stop, b.stop), step)


def _slice(whole: range, part: range) -> slice:
    return slice(whole.index(part[0]), whole.index(part[-1]) + 1, part.step // whole.step)
