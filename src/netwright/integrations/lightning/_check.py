"""Under `netwright check`, keep a Lightning run out of its folders, and resume it from ours."""

import functools
import os
from collections.abc import Callable
from weakref import WeakKeyDictionary

import lightning.pytorch as pl
from lightning.pytorch.loggers.logger import DummyLogger

from netwright.checkpoint._internal import Probe

PROBES: WeakKeyDictionary[pl.Trainer, Probe] = WeakKeyDictionary()


class _Logger(DummyLogger):
    """Logs nothing. A script that asks for its logger's folder gets one of ours."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder

    @property
    def log_dir(self) -> str:
        os.makedirs(self._folder, exist_ok=True)
        return self._folder

    @property
    def save_dir(self) -> str:
        return self.log_dir


def checkpoint_of(probe: Probe) -> str:
    return os.path.join(probe.directory, "check.ckpt")


def redirect(trainer: pl.Trainer, probe: Probe) -> None:
    trainer._default_root_dir = probe.directory  # type: ignore[attr-defined]
    for number, callback in enumerate(trainer.checkpoint_callbacks):
        if hasattr(callback, "dirpath"):
            callback.dirpath = os.path.join(probe.directory, str(number))


def install() -> None:
    """Step in before `fit` looks for its checkpoint, which is earlier than any callback's hook."""
    original: Callable[..., None] = pl.Trainer._fit_impl

    @functools.wraps(original)
    def fit(trainer: pl.Trainer, *arguments: object) -> None:
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        probe = PROBES.get(trainer) or Probe.attach(folder)
        assert probe is not None
        PROBES[trainer] = probe
        redirect(trainer, probe)
        trainer.loggers = [_Logger(probe.directory)] if trainer.loggers else []
        path = checkpoint_of(probe) if os.path.exists(checkpoint_of(probe)) else None
        original(trainer, *arguments[:4], path, *arguments[5:])

    pl.Trainer._fit_impl = fit  # type: ignore[method-assign,assignment]
