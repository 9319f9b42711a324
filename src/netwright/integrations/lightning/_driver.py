"""Lightning's calls to the life cycle. Its own callbacks write and prune, and the rest is there."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden

from netwright._private.lightning import saves_by_step_or_time, wrap
from netwright.checkpoint._internal import Lifecycle
from netwright.errors import ArgumentError
from netwright.integrations._attributes import ENTRY, named
from netwright.integrations.lightning._folder import (
    REQUESTS,
    folder_of,
    saver_of,
    writes_archives,
)
from netwright.integrations.lightning._io import snapshot_of
from netwright.integrations.lightning._store import Store
from netwright.store._internal import Checkpoint

Method = Callable[..., None]

_TORCH_LOADER = (
    "Training batches come from a torch DataLoader, so a run that resumes within an epoch repeats "
    "or skips samples. Build it as nw.DataLoader, with the same arguments"
)
_WITHIN_A_STEP = (
    "A checkpoint that is taken within a training step, as on an exception, may hold half of its "
    "changes. Save between batches only, as ExactResume does on SIGTERM"
)


class Driver:
    """Acts between two batches, on all ranks alike, whenever and wherever a signal arrived."""

    def __init__(
        self, stack: ExitStack, store: Store, life_in: Callable[..., Lifecycle], callback: object
    ) -> None:
        self._stack = stack
        self._store = store
        self._trainer = trainer = store.trainer
        self._life_in = life_in
        self._callback = callback
        self._saver = None if trainer.fast_dev_run else saver_of(trainer)
        self._last_at: int | None = None  # the batches in `last.ckpt`, once training has begun
        self.has_loaded = False
        self._is_owed = False  # a save that must wait for the epoch's end
        self._is_cut = False  # the epoch ends early, which a restart is not to take over
        self._requeue: Method = store.insides.requeue
        self._requeue_signal = 0
        for owner, name, around in (
            (*store.insides.place_of("load_checkpoint"), self._resume),
            (trainer.strategy, "setup", self._track),
            (trainer, "save_checkpoint", self._save_checkpoint),
            (trainer.strategy, "remove_checkpoint", self._remove_checkpoint),
            (trainer.fit_loop, "on_advance_end", self._end_epoch),
            (trainer.fit_loop, "on_run_end", self._end_run),
            # These two would save, and broadcast, in the middle of a batch.
            (*store.insides.place_of("requeue"), self._note_requeue),
            (*store.insides.place_of("note_sigterm"), self._note_sigterm),
        ):
            wrap(stack, owner, name, around)

    @cached_property
    def life(self) -> Lifecycle:
        """Begins on first use, which is after the savers have chosen their folders."""
        life = self._life_in(folder_of(self._trainer), saves=self._saver is not None)
        return self._stack.enter_context(life)

    @property
    def _batches(self) -> int:
        return int(self._trainer.fit_loop.epoch_loop.batch_progress.total.processed)

    @property
    def _is_tuning(self) -> bool:
        """Whether a tuner runs the loop, with callbacks of its own."""
        return self._callback not in self._trainer.callbacks

    @property
    def _has_begun(self) -> bool:
        return self._last_at is not None and not self._is_tuning

    def _resume(self, original: Method, path: object, *rest: object) -> None:
        trainer = self._trainer
        life = self.life
        with ExitStack() as stack:
            if REQUESTS[trainer].resumes_last or life.observer is not None:
                path, checkpoint = self._newest()
                wrap(stack, trainer.strategy, "load_checkpoint", lambda *_, **__: checkpoint)
            elif path is None and not trainer.global_step and writes_archives(trainer):
                life.refuse_earlier_run('To continue it, pass ckpt_path="last" to fit')
            original(path, *rest)
        self.has_loaded = True

    def _newest(self) -> tuple[str | None, object]:
        """Return the newest whole checkpoint that holds more than weights, and its path."""
        directory = self.life.directory
        only_weights: set[str] = set()

        def names() -> list[str]:
            found = sorted(directory.checkpoints(), key=self._time_of_last)
            return [item.name for item in reversed(found) if item.path not in only_weights]

        def read(path: str) -> tuple[str, dict[str, Any]]:
            return path, self._trainer.strategy.load_checkpoint(path)

        while found := self.life.find(read, names=names):
            if "optimizer_states" in found[1]:
                return found
            only_weights.add(found[0])
        return None, None

    def _time_of_last(self, item: Checkpoint) -> float:
        """Prefer a saver's last file, even if the run has gone back to an earlier step."""
        saver = self._saver
        is_last = saver and saver.save_last and item.name.startswith(saver.CHECKPOINT_NAME_LAST)
        return item.time.timestamp() if is_last and item.time else 0

    def _track(self, original: Method, trainer: pl.Trainer) -> None:
        original(trainer)
        entries = self._store.entries()
        if unknown := sorted(self.life.amend - entries.keys()):
            raise ArgumentError(
                f"amend names {unknown}. Give 'model', 'optimizers' or 'schedulers'."
            )
        self._store.state = self.life.track(entries)
        module = trainer.lightning_module
        is_as_stored = writes_archives(trainer) and not is_overridden("on_save_checkpoint", module)
        if self._saver and is_as_stored and isinstance(module.hparams, dict):
            snapshot_of({"hyper_parameters": {**module.hparams}})  # refuses now, not at a save

    def begin(self) -> None:
        if self._last_at is not None or self._is_tuning:
            return
        self._last_at = self._first = self._batches
        self._is_cut = self._ends_early()
        for saver in self._trainer.checkpoint_callbacks:
            on_exception = getattr(saver, "save_on_exception", False)
            if on_exception or isinstance(saver, OnExceptionCheckpoint):
                self.life.refuse(_WITHIN_A_STEP)
            if self._saves_within_epochs(saver) and not self._store.loaders.are_resumable:
                self.life.refuse(_TORCH_LOADER)
        skip = "builds", "logged", ENTRY  # they may hold timings, and unseeded generators
        self.life.begin(self._batches, named(self._trainer.callbacks), skip, omissions=False)

    def _saves_within_epochs(self, saver: pl.Callback) -> bool:
        if not isinstance(saver, ModelCheckpoint) or saver.save_weights_only:
            return False
        trainer = self._trainer
        validates = trainer.enable_validation and trainer.val_check_interval != 1
        return saves_by_step_or_time(saver) or validates

    def step(self) -> None:
        if not self._has_begun:
            return
        if self._batches == self._first + 1 and (reason := self._store.left_out()):
            self.life.refuse(reason)
        is_cut = self._ends_early()
        with _as_sigterm():
            requeue = self.life.step(
                self._save_last,
                steps=self._batches,
                due=is_cut and self._last_at != self._batches,
                stop=bool(self._requeue_signal),
                epoch=self._trainer.current_epoch,
            )
        self._is_cut = is_cut
        if requeue:
            self._requeue(self._requeue_signal, None)
            self._requeue_signal = 0

    def _ends_early(self) -> bool:
        """Say whether a limit on time or steps ends the run within an epoch that could go on."""
        loop = self._trainer.fit_loop.epoch_loop
        counts = loop.batch_progress
        is_over = counts.is_last_batch or counts.current.ready == self._trainer.num_training_batches
        return bool(not is_over and loop.done and self._store.loaders.are_resumable)

    def _end_epoch(self, original: Method) -> None:
        original()
        if self._has_begun:
            with _as_sigterm():
                self.life.poll(self._save_last, due=self._is_owed)

    def _end_run(self, original: Method) -> None:
        """Save before the last hooks, which may put averaged weights in place of the run's."""
        if self._has_begun and self._last_at != self._batches:
            self._save_last()
        original()
        if self._has_begun:
            with _as_sigterm():
                self.life.finish()

    def _inexactness(self) -> str | None:
        """Say why a checkpoint that is taken now would not resume exactly."""
        loop = self._trainer.fit_loop
        batches = loop.epoch_loop.batch_progress.current
        if batches.started > batches.processed:
            return _WITHIN_A_STEP
        is_open = loop.epoch_progress.total.started > loop.epoch_progress.total.processed
        in_epoch = is_open and batches.ready and not self._store.insides.is_epoch_done
        return _TORCH_LOADER if in_epoch and not self._store.loaders.are_resumable else None

    def _save_last(self) -> None:
        life = self.life
        saver = self._saver
        if life.observer is not None:
            self._trainer.save_checkpoint(life.directory.path("last.ckpt"), False)
        elif saver is not None:
            self._is_owed = life.exact and self._inexactness() is not None
            if not self._is_owed:
                saver.last_model_path = saver.last_model_path or self._unused_last(saver)
                self._trainer.save_checkpoint(saver.last_model_path, False)

    def _unused_last(self, saver: ModelCheckpoint) -> str:
        name = saver.CHECKPOINT_NAME_LAST
        paths = (saver.format_checkpoint_name({}, name, n or None) for n in itertools.count())
        return next(path for path in paths if not saver.file_exists(path, self._trainer))

    def _save_checkpoint(
        self, original: Method, filepath: str, weights_only: bool | None = None, *a: Any, **k: Any
    ) -> None:
        """Refuse weights that are not finite before a saver replaces its last good file."""
        is_last = self._saver is not None and filepath == self._saver.last_model_path
        if self._is_cut and is_last:
            return
        if self._has_begun:
            self.life.check_finite()
        original(filepath, weights_only, *a, **k)
        if self._has_begun and not weights_only:
            if is_last:
                self._last_at = self._batches
            if reason := self._inexactness() or self._store.left_out():
                self.life.refuse(reason)

    def _remove_checkpoint(self, original: Method, filepath: str) -> None:
        """Spare a file that the user has linked to. A saver moves its own link on."""
        own = {getattr(saver, "last_model_path", "") for saver in self._trainer.callbacks}
        links = set(map(str, filter(Path.is_symlink, Path(filepath).parent.glob("*")))) - own
        if not self._is_cut and os.path.realpath(filepath) not in map(os.path.realpath, links):
            original(filepath)

    def _note_requeue(self, _: Method, number: int, frame: object) -> None:
        self._requeue_signal = number

    def _note_sigterm(self, *_: object) -> None:
        self.life.termination.requested = True


@contextmanager
def _as_sigterm() -> Iterator[None]:
    """Exit with the exception that other callbacks know."""
    try:
        yield
    except SystemExit as error:
        raise SIGTERMException(error.code) from None
