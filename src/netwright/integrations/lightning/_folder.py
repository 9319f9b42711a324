"""Which folder is a Lightning run's, and what `ckpt_path="last"` means."""

import os
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import Strategy

from netwright._io.storage import Listed, join, listing
from netwright._private.lightning import Insides, has_own_version
from netwright.checkpoint._internal import observer_of
from netwright.errors import FileError
from netwright.integrations.lightning._io import ArchiveIO

LAST = "last"
_UNOBSERVED: WeakKeyDictionary[pl.Trainer, str] = WeakKeyDictionary()  # redirected runs' folders


class _ScratchLogger(DummyLogger):
    """Logs nothing. A script that asks for its logger's folder gets the observer's."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder

    @property
    def log_dir(self) -> str:
        os.makedirs(self._folder, exist_ok=True)
        return self._folder

    save_dir = log_dir


def saver_of(trainer: pl.Trainer) -> ModelCheckpoint | None:
    """Return the callback whose folder is the run's: one that keeps `last.ckpt`, if any does."""
    savers = [c for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint)]
    return min(savers, key=lambda c: (c.save_weights_only, not c.save_last), default=None)


def folder_of(trainer: pl.Trainer) -> str:
    """Return the run's folder as the script has chosen it."""
    folder = getattr(saver_of(trainer), "dirpath", None) or trainer.default_root_dir
    return _UNOBSERVED.get(trainer, str(folder))


def writes_archives(trainer: pl.Trainer) -> bool:
    """Say whether the checkpoints are ours. FSDP and DeepSpeed bypass the plugin."""
    plugin = trainer.strategy.checkpoint_io
    is_used = type(trainer.strategy).load_checkpoint is Strategy.load_checkpoint
    return is_used and isinstance(getattr(plugin, "checkpoint_io", plugin), ArchiveIO)


def choose(trainer: pl.Trainer, path: Any, resolve: Callable[[], Any], *, is_exact: bool) -> Any:
    """Return the path that `fit` is to load. `LAST` stays, for the life cycle to find."""
    saver = saver_of(trainer)
    if observer := observer_of(folder_of(trainer)):
        _UNOBSERVED[trainer] = folder_of(trainer)
        trainer.loggers = [_ScratchLogger(observer.directory)] if trainer.loggers else []
        _redirect(trainer, observer.directory)
        return None
    if not (is_exact and path == LAST and saver and writes_archives(trainer)):
        return resolve()
    logger = trainer.logger
    if saver.dirpath is None and logger and not has_own_version(logger):
        root = logger.save_dir or trainer.default_root_dir
        newest = _newest_version(join(str(root), str(logger.name)))
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                callback.dirpath = callback.dirpath or newest
    return LAST


def _redirect(trainer: pl.Trainer, scratch: str) -> None:
    """Keep an observed run out of the user's folders."""
    Insides(trainer).root_dir = scratch
    for number, callback in enumerate(trainer.checkpoint_callbacks):
        if hasattr(callback, "dirpath"):
            callback.dirpath = os.path.join(scratch, str(number))


def _newest_version(versions: str) -> str | None:
    """Of the folders that each start makes anew, return the one that was last saved to."""
    folders = (join(versions, f"{name}/checkpoints") for name in _listing(versions))
    saved = [
        (item.modified or 0, folder)
        for folder in folders
        for name, item in _listing(folder).items()
        if name.endswith(ModelCheckpoint.FILE_EXTENSION)
    ]
    return max(saved)[1] if saved else None


def _listing(folder: str) -> dict[str, Listed]:
    try:
        return listing(folder)
    except FileError:  # it is missing, or no folder
        return {}
