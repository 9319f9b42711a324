"""Continue a Lightning run from wherever in its loop a checkpoint was taken.

Lightning saves inside hooks, before a batch or an epoch is over, and on a restart skips what was
left: validation, epoch-end hooks, plateau schedulers. So the checkpoint's counters are rounded up
to a clean point, the rest is run here, and Lightning is told that it is no longer restarting.
That takes a few of its private loop methods; the tests resume from every kind of checkpoint.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.plugins import DoublePrecision
from lightning.pytorch.utilities.model_helpers import is_overridden

from netwright._private.lightning import (
    call_module_hook,
    lottery_tickets,
    revive_averaging,
    wrap,
)
from netwright._state._internal import Saved
from netwright.data._internal import Progress
from netwright.errors import CheckpointError
from netwright.integrations._stock_lightning import KEY
from netwright.integrations.lightning import _pruning
from netwright.integrations.lightning._driver import Driver
from netwright.integrations.lightning._store import Place, Store
from netwright.parallel._internal import RngState, capture_rng, restore_rng

Method = Callable[..., None]


class Fit:
    """One call of `Trainer.fit`, whose loop it wraps."""

    def __init__(self, stack: ExitStack, store: Store, driver: Driver) -> None:
        self._trainer = trainer = store.trainer
        self._insides = insides = store.insides
        self._store = store
        self._driver = driver
        self._resumed: tuple[Saved, Place] | None = None
        self._before_batch: tuple[RngState, dict[int, Progress]] | None = None
        self._deferred: list[Callable[[], object]] = []
        self._was_stopping = True
        loop = trainer.fit_loop
        batches = loop.epoch_loop
        for owner, name, around in (
            (trainer.strategy, "load_model_state_dict", self._load_model),
            (trainer.strategy, "load_optimizer_state_dict", self._load_optimizers),
            (*insides.place_of("sanity_check"), self._sanity_check),
            (loop, "run", self._run),
            (loop, "on_run_start", self._start_run),
            (loop, "setup_data", partial(store.builds.setup_data, "train")),
            (loop, "on_advance_start", self._start_epoch),
            (batches, "on_run_start", self._start_batches),
            (batches, "advance", self._advance),
            (batches.val_loop, "setup_data", partial(store.builds.setup_data, "val")),
            (batches.val_loop, "run", self._validate),
            (insides.train_results, "log", store.logged.log),
            (insides.train_results, "update_metrics", store.logged.update),
            (*insides.place_of("end_batch"), self._end_batch),
        ):
            wrap(stack, owner, name, around)
        if is_overridden("on_train_batch_end", trainer.lightning_module):
            # Lightning would save before the module's hook, which cannot be run later.
            for saver in trainer.checkpoint_callbacks:
                wrap(stack, saver, "on_train_batch_end", self._defer)

    def gather(self) -> dict[str, object]:
        loaders = self._store.loaders
        counts = self._trainer.fit_loop.epoch_loop.batch_progress.total
        handed = loaders.handed
        rng = None
        if counts.ready > counts.processed and self._before_batch is not None:
            rng, loaders.handed = self._before_batch
        self._note_early_stop()
        try:
            return self._store.gather(self._driver.life.group, rng)
        finally:
            loaders.handed = handed

    def load(self, checkpoint: dict[str, Any]) -> None:
        if self._driver.has_loaded:  # a tuner is undoing its trials
            return
        life = self._driver.life
        saved, place = self._resumed = self._store.read(checkpoint, life.group.rank)
        builds: Any = saved.states.get("builds")
        if builds is not None and saved.about["world_size"] == life.group.size:
            self._store.builds.load_state_dict(builds)
            self._store.builds.is_replaying = True
        self._trainer.should_stop = self._store.has_stopped = place.stopped
        if place.stopped:
            life.say(f"{saved.source} stopped early. Remove that callback to go on")

    def _load_model(self, original: Method, checkpoint: dict[str, Any], **options: object) -> None:
        module = self._trainer.lightning_module
        if isinstance(self._trainer.precision_plugin, DoublePrecision):
            # Lightning converts the module only afterwards, when the weights have lost bits.
            self._trainer.precision_plugin.convert_module(module)
        _pruning.as_built(checkpoint["state_dict"], _pruned(checkpoint), module)
        original(checkpoint, **options)

    def _load_optimizers(self, original: Method, checkpoint: dict[str, Any]) -> None:
        _pruning.apply(_pruned(checkpoint), self._trainer.lightning_module)
        optimizers = list(checkpoint["optimizer_states"])
        if self._resumed is None or len(optimizers) != len(self._trainer.optimizers):
            original(checkpoint)
            return
        saved, _ = self._resumed
        saved.states["optimizers"] = optimizers
        if "schedulers" in saved.states:  # or Lightning would undo an amendment
            checkpoint["lr_schedulers"] = []
        self._store.state.load_entries(saved, ["optimizers", "schedulers"], self._driver.life.amend)

    def _run(self, original: Method) -> None:
        original()
        loop = self._trainer.fit_loop
        if self._resumed is not None and not self._resumed[1].ended and self._store.loaders.all:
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

    def _sanity_check(self, original: Method) -> None:
        if self._resumed is None:
            self._store.attributes.mark(self._store.state)
            original()
            self._store.attributes.note_changes()

    def _start_run(self, original: Method) -> None:
        original()
        self._store.attributes.mark(self._store.state)

    def _start_epoch(self, original: Method) -> None:
        self._store.logged.end_epoch()
        if self._resumed is not None:
            saved, place = self._resumed
            self._restore(saved, place)
            if not place.in_epoch and not self._insides.will_rebuild:
                self._load_loaders(saved, place)
        original()

    def _restore(self, saved: Saved, place: Place) -> None:
        trainer = self._trainer
        self._store.builds.apply()
        for callback in trainer.callbacks:
            if isinstance(callback, StochasticWeightAveraging):
                revive_averaging(callback, trainer, in_epoch=place.in_epoch)
        trainer.accumulate_grad_batches = place.accumulation or trainer.accumulate_grad_batches
        self._driver.life.restore(saved, trainer.global_step)
        tickets = lottery_tickets(trainer)
        for name, number in place.tickets.items():
            trainer.lightning_module.get_parameter(name).data = tickets[number].data
        self._store.logged.apply(in_epoch=place.in_epoch)
        self._insides.train_loaders_built = place.reloaded
        if place.in_epoch_end and (place.ran_out or place.batches == trainer.num_training_batches):
            epochs = trainer.fit_loop.epoch_progress.current
            epochs.completed -= 1
            self._insides.step_schedulers("epoch", update_plateau_schedulers=True)
            epochs.completed += 1

    def _load_loaders(self, saved: Saved, place: Place) -> None:
        before = saved.about["world_size"]
        now = self._trainer.world_size
        for number, state in self._store.loaders.saved.items():
            if before != now and (place.in_epoch or number not in place.shared):
                raise CheckpointError(
                    f"{saved.source} was saved by {before} ranks, and Lightning's count of batches "
                    f"does not fit {now}. Resume on {before}, or from the end of an epoch with "
                    "nw.DataLoader's own sampler."
                )
            self._store.loaders.all[number].load_state_dict(state)

    def _start_batches(self, original: Method, fetcher: Any) -> None:
        resumed = self._resumed
        self._resumed = None
        loaders = self._store.loaders
        if resumed is not None:
            self._refetch(fetcher, *resumed)
        elif loaders.ours and fetcher.length is None and not self._trainer.current_epoch:
            iter(fetcher)  # it prefetched before the epoch was selected
        original(fetcher)
        loaders.begin_pass()
        self._driver.begin()
        if resumed is not None:
            self._catch_up(fetcher, resumed[1])

    def _refetch(self, fetcher: Any, saved: Saved, place: Place) -> None:
        if not place.in_epoch:
            iter(fetcher)
            return
        self._load_loaders(saved, place)
        rng = capture_rng()  # a third-party loader drew its seed when the epoch began
        iter(fetcher)
        restore_rng(rng)
        if place.adopted:
            for _ in range(place.batches):
                next(fetcher, None)
            fetcher.fetched -= place.batches  # Lightning adds them itself

    def _catch_up(self, fetcher: object, place: Place) -> None:
        """Run what was left of the batch in which the checkpoint was taken."""
        loop = self._trainer.fit_loop
        batches = loop.epoch_loop
        batches.restarting = False
        loop.on_iteration_done()
        batches.on_iteration_done()
        if place.in_epoch and place.in_validation:
            call_module_hook(self._trainer, "on_validation_end")
        if place.in_epoch and (place.in_batch or place.in_validation):
            self._insides.skips_validation = place.in_validation
            batches.on_advance_end(fetcher)

    def _advance(self, original: Method, fetcher: object) -> None:
        loaders = self._store.loaders
        self._before_batch = capture_rng(), loaders.handed or loaders.places()
        original(fetcher)

    def _defer(self, hook: Method, *arguments: object) -> None:
        self._deferred.append(partial(hook, *arguments))

    def _end_batch(self, original: Method) -> None:
        while self._deferred:
            self._deferred.pop(0)()
        if self._trainer.training:
            self._driver.step()
        original()

    def _validate(self, original: Callable[[], object]) -> object:
        self._was_stopping = self._trainer.should_stop
        outputs = original()
        self._note_early_stop()
        self._was_stopping = True
        return outputs

    def _note_early_stop(self) -> None:
        """A stop that validation decided is final. A time limit's is not."""
        self._store.has_stopped |= self._trainer.should_stop and not self._was_stopping


def _pruned(checkpoint: dict[str, Any]) -> _pruning.Pruned:
    pruned: _pruning.Pruned = checkpoint.get(KEY, {}).get("pruned", {})
    return pruned
