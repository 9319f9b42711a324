"""Open a file or a checkpoint's folder once, and build, check or copy any number of its entries."""

import json
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np

from netwright._io.kinds import ARCHIVE_SUFFIX, INDEX, TRAINER_INDEX
from netwright._io.storage import DamageError, is_folder, join, listing, look_up, split
from netwright.archive._internal import Layout, Options, extract
from netwright.errors import ArchiveError, MissingFileError
from netwright.store._chains._chain import Chain
from netwright.store._chains._link import NOTE
from netwright.store._shards import Part, Shards
from netwright.store._stages import joined

FILES = f"{NOTE}files"  # the digests of the files that a framework wrote
PLAIN = Options(as_numpy=True, keep_unknown=True)
_STOCK_WEIGHTS = "model.safetensors", "adapter_model.safetensors"


def index_of(folder: str) -> str:
    """Return the path of the file that commits a checkpoint's folder."""
    is_trainers = not folder.endswith(ARCHIVE_SUFFIX) and listing(folder, TRAINER_INDEX.__eq__)
    return join(folder, TRAINER_INDEX if is_trainers else INDEX)


class Archive(ExitStack):
    """An open archive, or the index of a checkpoint's folder.

    Args:
        path: The file or the folder.
        joins: Whether a key gives all of a model that is in stages, and not rank 0's stage.

    Attributes:
        chain: The bytes of that file.
        reader: Its table.
        is_sharded: Whether it is a folder, some of whose tensors `shards` may hold.
    """

    def __init__(self, path: str, *, joins: bool = True) -> None:
        super().__init__()
        self.path = path
        self.joins = joins
        self.is_sharded = is_folder(path)
        with ExitStack() as stack:
            self.chain = stack.enter_context(self._open())
            if not self.is_sharded and FILES in self.chain.links[0].metadata:
                self.path = split(path)[0] or "."  # a Trainer's index stands for its folder
                self.is_sharded = True
            self.shards = stack.enter_context(Shards(self.path, self._digests()))
            as_array = partial(self.shards.merge, options=Options(as_numpy=True))
            self.reader = Part(self.chain, as_array if self.is_sharded else None)
            self.push(stack.pop_all())

    def keys(self) -> list[Hashable]:
        return [*self.reader.items]

    def select(self, key: Hashable) -> tuple[Part, Any]:
        """Return the table that has a key, and its item. "model" is any framework's model."""
        if key == "model" and key not in self.reader.items:
            if "pytorch-lightning_version" in self.reader.items:
                key = "state_dict"
            elif self.is_sharded and (files := listing(self.path, _STOCK_WEIGHTS.__contains__)):
                reader = self.shards.open(max(files))
                return reader, reader.root
        item = self.reader.select(key)
        if not f"{key}".startswith("netwright") and self._is_under_ddp(key, item):
            self.reader.unwrap(item, "module")
        if self.joins and key is not None:
            item = joined(self.reader, key) or item
        return self.reader, item

    def has_stages(self, key: Hashable) -> bool:
        return joined(self.reader, key) is not None

    def load(
        self, key: Hashable = None, options: Options | None = None, *, merge: bool = True
    ) -> Any:
        """Build everything, or one key. Without `merge`, a split tensor stays a `Sharded`."""
        options = options or Options()
        if merge and self.is_sharded:
            options = options._replace(merge=partial(self.shards.merge, options=options))
        reader, item = self.select(key)
        return reader.build(item, options)

    def load_lazily(self, key: Hashable, options: Options) -> Any:
        """Build one key with a `Sharded` for each split or large tensor, for `shards` to read."""
        reader, item = self.select(key)
        return reader.build(item, options, self.shards.stand_ins(reader, item))

    def parts(self) -> list[Chain]:
        """Return its file, or its index and the files that hold its tensors."""
        split = self.reader.split_tensors().values() if self.is_sharded else ()
        found = (self.shards.find(piece, own.dtype)[0] for own in split for piece in own.pieces)
        return [self.chain, *dict.fromkeys(part.chain for part in found)]

    def files(self) -> list[str]:
        """Return the path of every file that reading it may touch."""
        beside = listing(self.path) if self.is_sharded else ()
        chained = [link.path for part in self.parts() for link in part.links]
        return chained + [join(self.path, name) for name in beside]

    def check_files(self) -> None:
        """Compare the files that a framework wrote in its folder with their digests."""
        self.shards.check()

    def check_restores(self) -> None:
        """Check the bytes that loading it would read, which is what a restart goes by."""
        self.check_files()
        for part in self.parts():
            if part.table is not None:
                part.check_entries()

    def verify(self, checked: set[tuple[str, str]] | None = None) -> None:
        """Check every byte of every file that it depends on, and that it would load.

        Args:
            checked: The paths and ids of files to take as whole. Those that pass are added.
        """
        checked = set() if checked is None else checked
        self.check_files()
        for part in self.parts():
            new = [link for link in part.links if (link.path, link.id) not in checked]
            for link in new:
                link.check_all()
            if part.links[0] in new and len(part.links) > 1:
                part.check_entries()
            checked.update((link.path, link.id) for link in new)
        self.reader.check_loads()

    def write(
        self,
        path: str,
        key: Hashable = None,
        values: Callable[[Hashable], np.ndarray | None] | None = None,
    ) -> None:
        """Write all of it, or one key, as a file that stands alone.

        The tensors of a state dict are named by their keys, and `values` may give others for them.
        """
        reader, item = self.select(key)
        reader.check_loads()
        items = reader.mapping(item)
        if key is not None and items is not None:
            values = values or (lambda name: reader.data(items[name]))
        notes = {} if values or key is not None else self.chain.links[0].notes
        notes.pop(FILES, None)
        table, blocks = extract(reader, item, reader.chain.blocks(), values)
        Layout.standalone(table, blocks, notes).store(path, self.files())

    def _is_under_ddp(self, key: Hashable, item: Any) -> bool:
        """Version 2 left DDP in a model's keys, but not in the names of optimized parameters."""
        keys = [*map(str, self.reader.mapping(item) or ())]
        if not (keys and all(name.startswith("module.") for name in keys)):
            return False
        with suppress(ArchiveError, LookupError, TypeError, AttributeError):
            if self.load("netwright", PLAIN)["version"] == 2:
                optimizers = self.load("netwright.layout", PLAIN)["groups"].values()
                names = {name for each in optimizers for row in each["names"] for name in row}
                return any(f"{key}.{name.removeprefix('module.')}" in names for name in keys)
        return False

    def _open(self) -> Chain:
        try:
            return Chain(index_of(self.path) if self.is_sharded else self.path)
        except MissingFileError:
            if not self.is_sharded or not look_up(self.path):
                raise
        cause = f"{INDEX} is missing. Copy the whole folder."
        if not split(self.path)[1].endswith(ARCHIVE_SUFFIX):
            cause = (
                f"{TRAINER_INDEX} is missing. Copy the whole folder or, if the stock Trainer wrote "
                "it, run `netwright adopt` on its run."
            )
        raise DamageError(f"{self.path} is damaged: {cause}", self.path)

    def _digests(self) -> dict[str, str]:
        try:
            return dict(json.loads(self.chain.links[0].metadata.get(FILES, "{}")).items())
        except (ValueError, AttributeError, RecursionError):
            raise self.chain.damaged("its list of files is malformed") from None
