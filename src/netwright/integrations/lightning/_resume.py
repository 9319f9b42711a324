"""Continue a Lightning run from wherever in its loop a checkpoint was taken.

Lightning saves inside hooks, before a batch or an epoch is over, and on a restart skips what was
left: validation, epoch-end hooks, plateau schedulers. So the checkpoint's counters are rounded up
to a clean point, the rest is run here, and Lightning is told that it is no longer restarting.
That takes a few of its private loop methods; the tests resume from every kind of checkpoint.
"""

import contextlib
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins import DoublePrecision
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden

from netwright._warmup import warm_up
from netwright.checkpoint._internal import (
    TORCH_LOADER,
    Group,
    Probe,
    RngState,
    Saved,
    capture_rng,
    restore_rng,
)
from netwright.data._internal import Progress, shards_itself
from netwright.errors import CheckpointError
from netwright.integrations._log import log
from netwright.integrations.lightning import _check as check
from netwright.integrations.lightning._hooks import Signals, check_version, wrap
from netwright.integrations.lightning._state import revive_averaging
from netwright.integrations.lightning._store import KEY, Place, Store

if Probe.is_active():
    check.install()


class ExactResume(pl.Callback):
    """A callback that makes every checkpoint of `Trainer.fit` resume bit for bit.

    It stores what Lightning leaves out, for each rank: RNG and loader states, half-accumulated
    gradients, frozen layers and logged sums. It also keeps Lightning from sharding a
    `nw.DataLoader` a second time.

    >>> import lightning.pytorch as pl
    >>> from netwright.integrations.lightning import ArchiveIO, ExactResume
    >>> trainer = pl.Trainer(plugins=[ArchiveIO()], callbacks=[ExactResume()], logger=False)
    """

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._store: Store | None = None
        self._fit: _Fit | None = None

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._close()
        check_version(trainer)
        warm_up()
        wrap(self._stack, trainer._data_connector, "_requires_distributed_sampler", _needs_sharding)
        if stage == "fit":
            self._store = Store(trainer)
            self._fit = _Fit(self._stack, trainer, self._store)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._close()

    def _close(self) -> None:
        self._stack.close()
        self._fit = None

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        assert self._store is not None
        _ = self._store.state  # it notes what the script has made, before that is restored

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        assert self._fit is not None
        self._fit.signals.listen()

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        assert self._store is not None
        for loader in self._store.loaders.ours.values():
            if len(self._store.loaders.all) > 1:  # a shorter loader cycles, into epochs of its own
                loader.set_epoch(trainer.current_epoch + 1)
            loader.set_epoch(trainer.current_epoch)

    def on_train_batch_start(self, *_: object, **__: object) -> None:
        assert self._fit is not None
        self._fit.begin_batch()

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        assert self._fit is not None
        self._fit.end_pass()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        assert self._fit is not None
        self._fit.ended = True

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        if self._fit is not None and isinstance(exception, SIGTERMException):
            self._fit.signals.save_last()

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._fit is not None:
            checkpoint[KEY] = self._fit.gather()
        elif self._store is not None:
            with contextlib.closing(Group()) as group:
                checkpoint[KEY] = self._store.gather(group, None, ended=True, stopped=False)

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._fit is not None and KEY in checkpoint:
            self._fit.load(checkpoint)


class _Fit:
    """One call of `Trainer.fit`, whose loop it wraps."""

    def __init__(self, stack: contextlib.ExitStack, trainer: pl.Trainer, store: Store) -> None:
        self._trainer: Any = trainer
        self._store, self._loaders = store, store.loaders
        self._group = stack.enter_context(contextlib.closing(Group()))
        self._resumed: tuple[Saved, Place] | None = None
        self._fetched: dict[int, Progress] = {}  # the loaders' places after a prefetched batch
        self._before_batch: tuple[RngState, dict[int, Progress]] | None = None
        self._deferred: list[Callable[[], object]] = []
        self.ended = self._stopped = self._has_warned = self._has_begun = False
        self._was_stopping = True
        if (probe := check.PROBES.get(trainer)) is not None:
            check.redirect(trainer, probe)
        self._probe: Probe | None = probe
        self.signals = Signals(stack, trainer, self._group)
        loop, batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
        wrap(stack, trainer.strategy, "load_model_state_dict", self._load_model)
        wrap(stack, trainer.strategy, "load_optimizer_state_dict", self._load_optimizers)
        wrap(stack, trainer, "_run_sanity_check", lambda run: self._resumed or run())
        wrap(stack, loop, "run", self._run)
        wrap(stack, loop, "setup_data", lambda run: store.builds.setup_data("train", run))
        wrap(stack, loop, "on_advance_start", self._start_epoch)
        wrap(stack, batches, "on_run_start", self._start_batches)
        wrap(stack, batches, "advance", self._advance)
        wrap(stack, batches.val_loop, "setup_data", lambda run: store.builds.setup_data("val", run))
        wrap(stack, batches.val_loop, "run", self._validate)
        wrap(stack, batches._results, "log", store.logged.log)
        wrap(stack, batches._results, "update_metrics", store.logged.update)
        wrap(stack, trainer._logger_connector, "on_batch_end", self._end_batch)
        if is_overridden("on_train_batch_end", trainer.lightning_module):
            # Lightning would save before the module's hook, which cannot be run later.
            for saver in trainer.checkpoint_callbacks:
                wrap(stack, saver, "on_train_batch_end", self._defer)

    def gather(self) -> dict[str, object]:
        loop, loaders = self._trainer.fit_loop.epoch_loop, self._loaders
        counts, handed, rng = loop.batch_progress.total, loaders.handed, None
        if counts.ready > counts.processed and self._before_batch is not None:
            rng, loaders.handed = self._before_batch
            if counts.started > counts.processed:
                self._warn(
                    "This checkpoint is taken within a training step, which will run again. It is "
                    "exact only if the step has changed no weight, gradient or buffer yet."
                )
        elif loop.batch_progress.current.ready and not loop._is_training_done:
            kinds = (x for x in loaders.all if not hasattr(x, "state_dict"))
            if any(isinstance(loader, torch.utils.data.DataLoader) for loader in kinds):
                self._warn(f"{TORCH_LOADER}.")
        self._note_early_stop()
        try:
            return self._store.gather(self._group, rng, ended=self.ended, stopped=self._stopped)
        finally:
            loaders.handed = handed

    def _warn(self, message: str) -> None:
        if not (self._has_warned or self._group.rank):
            self._has_warned = True
            warnings.warn(message, stacklevel=2)

    def load(self, checkpoint: dict[str, Any]) -> None:
        self._resumed = saved, place = self._store.read(checkpoint, self._group.rank)
        builds: Any = saved.states.pop("builds", None)
        if builds is not None and saved.about["world_size"] == self._group.size:
            self._store.builds.load_state_dict(builds)
            self._store.builds.is_replaying = True
        self._trainer.should_stop = self._stopped = place.stopped
        if not self._group.rank:
            log.info("restored %s (step %d)", saved.source, checkpoint["global_step"])
            if place.stopped:
                log.info("%s stopped early. Remove that callback to go on", saved.source)

    def _load_model(self, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        if isinstance(precision := self._trainer.precision_plugin, DoublePrecision):
            # Lightning converts the module only afterwards, when the weights have lost bits.
            precision.convert_module(self._trainer.lightning_module)
        original(*args, **kwargs)

    def _load_optimizers(self, original: Callable[..., None], checkpoint: dict[str, Any]) -> None:
        if self._resumed is None or len(checkpoint["optimizer_states"]) != len(
            self._trainer.optimizers
        ):
            original(checkpoint)
            return
        saved, _ = self._resumed
        saved.states["optimizers"] = list(checkpoint["optimizer_states"])
        self._store.state.load_entries(saved, ["optimizers"])

    def _run(self, original: Callable[[], None]) -> None:
        original()
        loop = self._trainer.fit_loop
        if self._resumed is not None and not self._resumed[1].ended and self._loaders.all:
            # No batch is left, so Lightning has skipped the hooks that end the epoch and the run.
            loop.reset()
            loop.on_run_start()
            if self._resumed[1].in_epoch:
                loop.on_advance_start()
                loop.advance()
                loop.on_advance_end()
            else:
                self._restore(*self._resumed)
                self._resumed = None
            loop.on_iteration_done()
            loop.on_run_end()
        if self._probe is not None and self._has_begun:
            self._probe.finish(loop.epoch_loop.batch_progress.total.processed)

    def _start_epoch(self, original: Callable[[], None]) -> None:
        self._store.logged.end_epoch()
        if self._resumed is not None:
            saved, place = self._resumed
            self._restore(saved, place)
            if not place.in_epoch and not self._trainer.fit_loop._should_reload_train_dl:
                self._load_loaders(saved, place)
        original()

    def _restore(self, saved: Saved, place: Place) -> None:
        trainer, loop, store = self._trainer, self._trainer.fit_loop, self._store
        store.builds.apply()
        revive_averaging(trainer, in_epoch=place.in_epoch)
        trainer.accumulate_grad_batches = place.accumulation or trainer.accumulate_grad_batches
        store.state.restore(saved, self._group)
        store.logged.apply(in_epoch=place.in_epoch)
        loop._last_train_dl_reload_epoch = place.reloaded
        if place.in_epoch_end and (place.ran_out or place.batches == trainer.num_training_batches):
            loop.epoch_progress.current.completed -= 1
            loop.epoch_loop._update_learning_rates("epoch", update_plateau_schedulers=True)
            loop.epoch_progress.current.completed += 1

    def _load_loaders(self, saved: Saved, place: Place) -> None:
        before, now = saved.about["world_size"], self._trainer.world_size
        for number, state in self._loaders.saved.items():
            if before != now and (place.in_epoch or number not in place.shared):
                raise CheckpointError(
                    f"{saved.source} was saved by {before} ranks, and Lightning's count of batches "
                    f"does not fit {now}. Resume on {before}, or from the end of an epoch with "
                    "nw.DataLoader's own sampler."
                )
            self._loaders.all[number].load_state_dict(state)

    def _start_batches(self, original: Callable[[object], None], fetcher: Any) -> None:
        trainer, (resumed, self._resumed) = self._trainer, (self._resumed, None)
        in_epoch = resumed is not None and resumed[1].in_epoch
        if resumed is not None:
            if in_epoch:
                self._load_loaders(*resumed)
            rng = capture_rng()
            iter(fetcher)
            if in_epoch:  # a third-party loader drew its seed when the epoch began
                restore_rng(rng)
        elif self._loaders.ours and fetcher.length is None and not trainer.current_epoch:
            iter(fetcher)  # it prefetched before the epoch was selected
        original(fetcher)
        self._fetched = self._loaders.places()
        if fetcher.length is None:  # so that a checkpoint taken now leaves out the prefetch
            self._loaders.handed = {n: x._cursor.anchor for n, x in self._loaders.ours.items()}
        loop = trainer.fit_loop.epoch_loop
        if self._probe is not None and not self._has_begun:
            others = {type(callback).__name__: callback for callback in trainer.callbacks}
            steps = loop.batch_progress.total.processed
            skip = "builds", "logged"  # they hold unseeded generators' states, and timings
            self._probe.start(self._store.state, self._group, steps, others, skip=skip)
        self._has_begun = True
        if resumed is None:
            return
        loop.restarting = False
        for each in trainer.fit_loop, loop:
            each.on_iteration_done()
        place = resumed[1]
        if in_epoch and place.in_validation:
            call._call_lightning_module_hook(trainer, "on_validation_end")
        if in_epoch and (place.in_batch or place.in_validation):
            loop._skip_next_val = place.in_validation
            loop.on_advance_end(fetcher)

    def _advance(self, original: Callable[[object], None], fetcher: object) -> None:
        self._before_batch = capture_rng(), self._loaders.handed or self._loaders.places()
        original(fetcher)

    def begin_batch(self) -> None:
        now, fetcher = self._loaders.places(), self._trainer.fit_loop._data_fetcher
        prefetches = fetcher.length is None and hasattr(fetcher, "prefetch_batches")
        self._loaders.handed, self._fetched = self._fetched if prefetches else {}, now

    def _defer(self, hook: Callable[..., object], *arguments: object) -> None:
        self._deferred.append(partial(hook, *arguments))

    def _end_batch(self, original: Callable[[], None]) -> None:
        trainer = self._trainer
        while self._deferred:
            self._deferred.pop(0)()
        is_tuning = not any(isinstance(callback, ExactResume) for callback in trainer.callbacks)
        if self._probe is not None and trainer.training and not is_tuning:
            steps = trainer.fit_loop.epoch_loop.batch_progress.total.processed
            save = partial(trainer.save_checkpoint, check.checkpoint_of(self._probe), False)
            self._probe.step(steps, save, trainer.current_epoch)
        original()

    def end_pass(self) -> None:
        fetcher, loaders = self._trainer.fit_loop._data_fetcher, self._loaders
        loaders.handed = {}
        if len(loaders.all) == 1 and loaders.ours and fetcher.length is not None:
            # Lightning counts batches, and so never lets the pass find its end.
            with contextlib.suppress(TypeError):
                if fetcher.fetched >= len(loaders.all[0]):
                    next(fetcher.iterator._iterator.iterators[0], None)

    def _validate(self, original: Callable[[], object]) -> object:
        self._was_stopping = self._trainer.should_stop
        outputs = original()
        self._note_early_stop()
        self._was_stopping = True
        return outputs

    def _note_early_stop(self) -> None:
        """A stop that validation decided is final. A time limit's is not."""
        self._stopped |= self._trainer.should_stop and not self._was_stopping


def _needs_sharding(
    original: Callable[[object], bool], loader: torch.utils.data.DataLoader[object]
) -> bool:
    samplers = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    return not any(map(shards_itself, (loader, *samplers))) and original(loader)
