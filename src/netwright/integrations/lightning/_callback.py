"""The callback: which of Lightning's hooks calls what."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch

from netwright._private.lightning import PATHS, Insides, intercept_ckpt_path, wrap
from netwright._warmup import warm_up
from netwright.checkpoint._internal import TEN_MINUTES, Lifecycle
from netwright.data._internal import shards_itself
from netwright.integrations import _versions
from netwright.integrations._stock_lightning import KEY
from netwright.integrations.lightning._driver import Driver
from netwright.integrations.lightning._fit import Fit
from netwright.integrations.lightning._folder import note_request, return_to_last_version
from netwright.integrations.lightning._secrets import hide_in_messages, respell_folders
from netwright.integrations.lightning._store import Store
from netwright.parallel._internal import Group


class ExactResume(pl.Callback):
    """A callback that makes every checkpoint of `Trainer.fit` resume bit for bit.

    It stores what Lightning leaves out, for each rank: RNG and loader states, half-accumulated
    gradients, frozen layers, logged sums and callbacks' attributes. It claims the folder of
    `ModelCheckpoint`, and saves `last.ckpt` there on SIGTERM and at the end. It also keeps
    Lightning from sharding a `nw.DataLoader` again.

    Args:
        every: Also save `last.ckpt` after this many batches, or this much time. None never does.
        exact: Refuse a run that is known not to resume bit for bit. False accepts it.
        amend: Of "model", "optimizers" and "schedulers", those whose settings are the script's
            and not the checkpoint's. Without it, a change is refused.

    >>> import lightning.pytorch as pl
    >>> from netwright.integrations.lightning import ArchiveIO, ExactResume
    >>> trainer = pl.Trainer(plugins=[ArchiveIO()], callbacks=[ExactResume()], logger=False)
    """

    _store: Store  # from the first call of `fit` on

    def __init__(
        self,
        *,
        every: int | timedelta | None = TEN_MINUTES,
        exact: bool = True,
        amend: Iterable[str] = (),
    ) -> None:
        self._life_in = partial(Lifecycle, kind="lightning", every=every, exact=exact, amend=amend)
        self._stack = ExitStack()
        self._fit: Fit | None = None

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._close()
        _versions.require("lightning", pl.__version__, trainer, PATHS.values())  # type: ignore[attr-defined]
        warm_up()
        wrap(self._stack, *Insides(trainer).place_of("needs_sharding"), _needs_sharding)
        if stage == "fit":
            return_to_last_version(trainer)
            self._store = Store(trainer)
            driver = Driver(self._stack, self._store, self._life_in, self)
            self._fit = Fit(self._stack, self._store, driver)

    def _close(self, *_: object, **__: object) -> None:
        self._fit = None
        self._stack.close()

    teardown = on_exception = _close

    def on_train_epoch_start(self, trainer: pl.Trainer, *_: object) -> None:
        self._store.loaders.set_epoch(trainer.current_epoch)

    def on_train_batch_start(self, *_: object, **__: object) -> None:
        self._store.loaders.begin_batch()

    def on_train_epoch_end(self, *_: object) -> None:
        self._store.loaders.end_pass()

    def on_train_end(self, *_: object) -> None:
        self._store.has_ended = True

    def on_save_checkpoint(
        self, trainer: pl.Trainer, _: object, checkpoint: dict[str, Any]
    ) -> None:
        respell_folders(trainer, checkpoint, hide=True)
        if self._fit is not None:
            checkpoint[KEY] = self._fit.gather()
        elif hasattr(self, "_store"):
            with closing(Group()) as group:
                checkpoint[KEY] = self._store.gather(group)

    def on_load_checkpoint(
        self, trainer: pl.Trainer, _: object, checkpoint: dict[str, Any]
    ) -> None:
        respell_folders(trainer, checkpoint, hide=False)
        if self._fit is not None and KEY in checkpoint:
            self._fit.load(checkpoint)


def _needs_sharding(
    original: Callable[[object], bool], loader: torch.utils.data.DataLoader[object]
) -> bool:
    samplers = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    return not any(map(shards_itself, (loader, *samplers))) and original(loader)


intercept_ckpt_path(partial(note_request, ExactResume))
hide_in_messages()
