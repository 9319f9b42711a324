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

from netwright._io.storage import join
from netwright._private.lightning import Insides, has_own_version
from netwright.checkpoint._internal import observer_of
from netwright.integrations._stock_lightning import newest_version
from netwright.integrations.lightning._io import ArchiveIO


@dataclass
class Request:
    """What a call of `fit` asked for, which Lightning has forgotten by its first hook."""

    resumes_last: bool = False  # the life cycle is to find the checkpoint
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


def note_request(kind: type, trainer: Any, path: object, resolve: Callable[[], object]) -> object:
    """Return the path that `fit` is to load, or None if a callback of `kind` will find it."""
    folder = folder_of(trainer)
    if observer := observer_of(folder):  # keep the run out of the user's folders
        REQUESTS[trainer] = Request(folder=folder)
        trainer.loggers = [_ScratchLogger(observer.directory)] if trainer.loggers else []
        Insides(trainer).root_dir = observer.directory
        for number, callback in enumerate(trainer.checkpoint_callbacks):
            if hasattr(callback, "dirpath"):
                callback.dirpath = os.path.join(observer.directory, str(number))
        return None
    has_callback = any(isinstance(callback, kind) for callback in trainer.callbacks)
    is_ours = has_callback and saver_of(trainer) is not None and writes_archives(trainer)
    has_new_version = trainer.logger is not None and not has_own_version(trainer.logger)
    REQUESTS[trainer] = request = Request(is_ours and path == "last", has_new_version)
    return None if request.resumes_last else resolve()


def return_to_last_version(trainer: Any) -> None:
    """Give savers with no folder the one that the run had before this start."""
    if not (REQUESTS[trainer].resumes_last and REQUESTS[trainer].has_new_version):
        return
    root = trainer.logger.save_dir or trainer.default_root_dir
    for saver in trainer.checkpoint_callbacks:
        if isinstance(saver, ModelCheckpoint) and saver.dirpath is None:
            saver.dirpath = newest_version(join(str(root), str(trainer.logger.name)))
