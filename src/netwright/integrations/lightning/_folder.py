"""Which folder is a Lightning run's, and what `ckpt_path="last"` means."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import Strategy

from netwright._io.storage import Listed, join, listing
from netwright._io.urls import redacted
from netwright._private.lightning import Insides, has_own_version
from netwright.checkpoint._internal import observer_of
from netwright.errors import FileError
from netwright.integrations.lightning._io import ArchiveIO


@dataclass
class Request:
    """What a call of `fit` asked for, which Lightning has forgotten by its first hook."""

    wants_last: bool = False
    has_new_version: bool = False  # its logger chooses another folder at each start
    folder: str | None = None  # the script's own, if an observer has redirected the run


REQUESTS: WeakKeyDictionary[pl.Trainer, Request] = WeakKeyDictionary()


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
    return REQUESTS.get(trainer, Request()).folder or str(folder)


def writes_archives(trainer: pl.Trainer) -> bool:
    """Say whether the checkpoints are ours. FSDP and DeepSpeed bypass the plugin."""
    plugin = trainer.strategy.checkpoint_io
    is_used = type(trainer.strategy).load_checkpoint is Strategy.load_checkpoint
    return is_used and isinstance(getattr(plugin, "checkpoint_io", plugin), ArchiveIO)


def note_request(
    trainer: pl.Trainer, path: Any, resolve: Callable[[], Any], *, has_callback: bool
) -> Any:
    """Return the path that `fit` is to load, or None if the life cycle will find it."""
    folder = folder_of(trainer)
    has_new_version = trainer.logger is not None and not has_own_version(trainer.logger)
    REQUESTS[trainer] = Request(path == "last", has_new_version)
    if observer := observer_of(folder):
        REQUESTS[trainer] = Request(folder=folder)
        trainer.loggers = [_ScratchLogger(observer.directory)] if trainer.loggers else []
        _redirect(trainer, observer.directory)
        return None
    return None if has_callback and resumes_last(trainer) else resolve()


def resumes_last(trainer: pl.Trainer) -> bool:
    return REQUESTS[trainer].wants_last and bool(saver_of(trainer)) and writes_archives(trainer)


def return_to_last_version(trainer: Any) -> None:
    """Give savers with no folder the one that the run had before this start."""
    if resumes_last(trainer) and REQUESTS[trainer].has_new_version:
        root = trainer.logger.save_dir or trainer.default_root_dir
        for saver in trainer.checkpoint_callbacks:
            if isinstance(saver, ModelCheckpoint) and saver.dirpath is None:
                saver.dirpath = _newest_version(join(str(root), str(trainer.logger.name)))


def respell_folders(trainer: Any, checkpoint: dict[str, Any], *, hide: bool) -> None:
    """Take a URL's password out of the paths that savers store, or put it back."""

    def respelled(value: object) -> object:
        if isinstance(value, dict):
            return {respelled(key): respelled(item) for key, item in value.items()}
        return value.replace(old, new) if isinstance(value, str) else value

    states = checkpoint.get("callbacks", {})
    for saver in trainer.checkpoint_callbacks:
        folder = str(getattr(saver, "dirpath", ""))
        old, new = (folder, redacted(folder)) if hide else (redacted(folder), folder)
        if saver.state_key in states and old != new:
            states[saver.state_key] = respelled(states[saver.state_key])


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
