"""Open a file or a sharded checkpoint once, and build any number of its entries."""

import os
from collections.abc import Hashable
from contextlib import ExitStack

from netwright._io.kinds import ARCHIVE_SUFFIX, INDEX, step_of
from netwright._io.storage import is_folder, is_url, join, listing, split
from netwright.archive._arrays import Options
from netwright.archive._container import DamageError
from netwright.archive._decode import Decoder
from netwright.archive._encode import collector_paused
from netwright.archive._reader import Reader
from netwright.archive._sharded import Shards
from netwright.archive._table import SHARDED
from netwright.errors import MissingFileError


def is_run(path: str) -> bool:
    """Say whether a path is a folder other than a sharded checkpoint."""
    if not is_folder(path) or step_of(name := split(path)[1]) is not None:
        return False
    names = listing(path)
    if INDEX in names:
        return False
    return not name.endswith(ARCHIVE_SUFFIX) or any(step_of(n) is not None for n in names)


class Archive(ExitStack):
    """An open archive, or the index of a sharded checkpoint."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path, self.is_sharded = path, is_folder(path)
        try:
            self.reader = self.enter_context(Reader(join(path, INDEX) if self.is_sharded else path))
        except MissingFileError:
            if self.is_sharded and not is_url(path) and os.path.isdir(path):
                raise DamageError(
                    f"{path} is damaged: {INDEX} is missing. Copy the whole folder.", path
                ) from None
            raise

    def load(
        self, key: Hashable = None, options: Options | None = None, *, merge: bool = True
    ) -> object:
        """Build everything, or one key. Without `merge`, a split tensor stays a `Sharded`."""
        reader, options = self.reader, options or Options()
        item = reader.root if key is None else reader.select(key)
        device = None if callable(options.device) else options.device
        with (
            collector_paused(),
            Shards(self.path, as_numpy=options.as_numpy, verify=options.verify) as shards,
        ):
            overrides = {SHARDED: shards.merging(device)} if merge and self.is_sharded else {}
            return Decoder(reader, [item], options, overrides).decode()[0]
