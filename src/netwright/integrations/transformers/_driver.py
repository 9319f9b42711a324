"""One call of `Trainer.train`: which of its events calls which method of the life cycle.

A checkpoint is taken only between two steps of the optimizer.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from netwright._io.kinds import TRAINER_INDEX
from netwright._private.transformers import overridden, push_checkpoint, write_stock_files
from netwright.checkpoint._internal import Lifecycle
from netwright.data import DataLoader
from netwright.errors import CheckpointError
from netwright.integrations._attributes import ENTRY, Attributes
from netwright.integrations.transformers import _folders
from netwright.integrations.transformers._entries import Callbacks, entries
from netwright.integrations.transformers._position import Epochs, skip_to
from netwright.integrations.transformers._stored import VERSION, Stored, read_model
from netwright.integrations.transformers._weights import AS_BUILT, Weights, load_from_files
from netwright.parallel._internal import RngState, capture_rng, restore_rng

# With these, the stock code would start the epoch over, evaluate again, and rebuild the callbacks.
_OFF_WHILE_RESUMING = "ignore_data_skip", "eval_on_start", "restore_callback_states_from_checkpoint"


class Driver:
    """Hears the `TrainerEvents`.

    Attributes:
        folder: The checkpoint that the run continues from.
    """

    loader: DataLoader[object]

    def __init__(self, trainer: Any, life: Lifecycle, trial: object) -> None:
        self._trainer = trainer
        self._life = life
        self._trial = trial
        self._epochs = Epochs()
        self._resuming = ExitStack()
        self._origin: dict[str, object] = {}
        self._jit: Any = None
        self._transient: str | None = None  # a checkpoint that the script did not ask for
        self._own_until = -1  # the step up to which the directory's checkpoints are this run's
        self._saved_at: tuple[int, bool] | None = None
        self._saved_rng: RngState | None = None
        self._may_stop_early = self._stopped_early = self._is_preempted = False

    def open(self, stack: ExitStack, given: str | bool | None) -> None:
        """Find the checkpoint, and join the Trainer until `stack` closes."""
        trainer = self._trainer
        self._stored = _folders.find(self._life, given)
        self.folder = None if self._stored is None else self._stored.folder
        stack.enter_context(self._resuming)
        if self._stored is not None:
            off = dict.fromkeys(_OFF_WHILE_RESUMING, False)
            self._resuming.enter_context(overridden(trainer.args, **off))
        for callback in trainer.callback_handler.callbacks:
            # The stock just-in-time callback would save within a step.
            if (manager := getattr(callback, "jit_manager", None)) is not None:
                self._jit = manager
                callback.jit_manager = None
                stack.callback(_hand_back, callback, manager)
        trainer.add_callback(self._epochs)
        stack.callback(trainer.remove_callback, self._epochs)
        self._callbacks = Callbacks(trainer.callback_handler.callbacks)

    # Resuming

    def first_position(self, stock: tuple[int, int], per_epoch: int) -> tuple[int, int]:
        if self.folder is None:
            return stock
        # With auto_find_batch_size, training may begin a second time.
        self._stored = self._stored or Stored.read(self.folder, self._life.group.rank)
        facts = self._stored.facts
        state = self._trainer.state
        for callback in self._callbacks:  # the stock code expects an entry for each
            if isinstance(callback, ExportableState):
                state.stateful_callbacks.setdefault(type(callback).__name__, {})
        steps_in_epoch = per_epoch if has_length(self.loader) else None
        self._check_batch_size(facts, steps_in_epoch)
        if facts.get("stopped_by") and self._callbacks.settings.startswith(facts["stopped_by"]):
            self._life.say(f"{self.folder} stopped early. Change or remove that callback to go on")
            return state.num_train_epochs, 0
        if state.global_step >= state.max_steps:
            return state.num_train_epochs, 0
        if facts.get("adopted"):
            skip_to(self.loader, *stock, self._trainer.args.world_size)
            place = self.loader.state_dict()
            facts |= {"epoch": place["epoch"], "in_epoch": place["position"] > 0 or bool(stock[1])}
        epoch, steps = self._epochs.resume(facts, state.global_step, steps_in_epoch)
        return epoch, steps * self._trainer.args.gradient_accumulation_steps

    def _check_batch_size(self, facts: dict[str, Any], per_epoch: int | None) -> None:
        state = self._trainer.state
        size = self._trainer.get_total_train_batch_size(self._trainer.args)
        remedy = "Keep the product of ranks, batch size and gradient_accumulation_steps"
        if facts.get("batch_size", size) != size:
            raise CheckpointError(
                f"{self.folder} took {facts['batch_size']} samples a step and this run takes "
                f"{size}, so its count of steps would be wrong. {remedy}."
            )
        if (
            facts.get("adopted")
            and per_epoch
            and abs(state.global_step - state.epoch * per_epoch) > 1
        ):
            self._life.refuse(
                f"{self.folder} was at epoch {state.epoch:.2f} after {state.global_step} steps, "
                f"and here an epoch has {per_epoch}. {remedy}"
            )

    def prepared(self) -> None:
        owners = self._callbacks.named | {"trainer": self._trainer}
        self._attributes = Attributes(owners, self._is_cut_short)
        parts = entries(self._trainer, self.loader, self._callbacks)
        state = self._life.track(parts | {ENTRY: self._attributes})
        self._weights = Weights(state, self._trainer)
        stored = self._stored
        self._stored = None
        self._epochs.start = partial(self._start, stored)
        if stored is None:
            return
        if AS_BUILT in stored.facts:
            state.check_names(stored.saved, (), {*self._life.amend, ENTRY})
        own = self._weights.now()
        as_built = stored.facts.get(AS_BUILT, {})
        for name in filter(as_built.__contains__, own):
            changed = self._weights.changed(as_built[name], name)
            if changed and name not in self._life.amend:
                self._life.refuse(
                    f"{stored.folder} was trained on other frozen weights than the script builds "
                    f"now, first in {name}.{changed[0]}. Load the same model, and seed whatever is "
                    f"drawn at random. To go on with these, pass the Trainer amend=[{name!r}]"
                )
            for key in own[name].keys() & as_built[name]:
                stored.saved.states[name][key] = own[name][key]
        self._load_model(stored)  # as with the stock Trainer, on_train_begin sees the weights

    def _load_model(self, stored: Stored) -> None:
        if "model" in stored.saved.states:
            saved = replace(stored.saved, states=dict(stored.saved.states))
            self._life.state.load_entries(saved, ["model"], amend=self._life.amend)
        elif lacking := load_from_files(self._trainer, stored.folder):
            self._life.refuse(
                f"{stored.folder} does not hold the trained weight {lacking[0]}, which peft left "
                "out. Start a new run from the adapter"
            )

    def _start(self, stored: Stored | None) -> None:
        life = self._life
        step = self._trainer.state.global_step
        self._attributes.mark(life.state)
        if stored is not None:
            if "model" not in stored.saved.states:
                self._load_model(stored)
            about: dict[str, Any] = {**stored.saved.about}
            life.restore(stored.saved, step)
            origin = {"path": stored.folder, "step": step, "reset": []}
            if life.directory.is_at(str(Path(stored.folder).parent)):
                origin = about.get("origin", {})
                self._own_until = step
                if stored.facts.get("is_transient"):
                    self._transient = Path(stored.folder).name
            self._origin = {"origin": origin} if origin else {}
        if life.saves and not self._trainer.args.save_only_model:
            life.rehearse()
        life.begin(step, self._callbacks.named, [ENTRY])  # that may hold timings

    def epoch_offset(self, epoch: int, *, is_resumed: bool) -> int:
        self._attributes.note_changes()  # those of `on_epoch_begin`, which a resume runs again
        self._epochs.number = epoch + self._epochs.offset
        if not is_resumed:
            self._epochs.began = self._trainer.state.global_step
        return self._epochs.offset

    def has_batches_left(self) -> bool:
        """Say whether the restored epoch has any. A stream may have ended within the last step."""
        return self.loader._cursor.now.epoch == self._epochs.number

    # Saving

    def between_steps(self, log_save_evaluate: Callable[[], None]) -> None:
        if self._is_preempted:  # the epoch is not really over
            return
        trainer = self._trainer
        self._resuming.close()
        self._saved_rng = None
        self._may_stop_early = not trainer.control.should_training_stop
        log_save_evaluate()
        if self._saved_rng is not None:  # `on_save` may have drawn, which a resume would skip
            restore_rng(self._saved_rng)
        self._note_early_stop()
        self._may_stop_early = False
        step = trainer.state.global_step
        is_stopping = trainer.control.should_training_stop
        is_preempted = self._jit is not None and self._jit.is_checkpoint_requested
        due = self._life.saves and (is_preempted or self._is_cut_short())
        due = due or self._saved_rng is not None
        if self._epochs.is_open:
            decide = partial(self._life.step, steps=step, epoch=self._epochs.number)
        else:
            decide = partial(self._life.poll)
            due = due and (not is_stopping or self._saved_at != (step, True))
        if decide(self._save_unasked, due=due, stop=is_preempted) and not is_stopping:
            trainer.control.should_training_stop = self._is_preempted = True
            trainer.state.best_model_checkpoint = None  # or the new one could be removed for it

    def _is_cut_short(self) -> bool:
        state = self._trainer.state
        return bool(
            self._trainer.control.should_training_stop and state.global_step < state.max_steps
        )

    def _note_early_stop(self) -> None:
        """A stop that logged or evaluated figures decided is final. A time limit's is not."""
        self._stopped_early |= self._may_stop_early and self._trainer.control.should_training_stop

    def _save_unasked(self) -> None:
        if self._saved_at != (self._trainer.state.global_step, self._epochs.is_open):
            self.save(is_asked=False)

    def save(self, *, is_asked: bool = True) -> None:
        """Write a checkpoint. One that the script has not asked for lasts only until the next."""
        trainer = self._trainer
        args = trainer.args
        life = self._life
        step = life.steps = trainer.state.global_step
        name = life.directory.name_of(step)
        life.check_finite()  # the archive only refers to the weights, so its own review misses them
        self._note_early_stop()
        self._saved_rng = capture_rng()
        if self._saved_at is None:
            life.on_writers(partial(_folders.set_aside_later, life.directory, self._own_until))
        stored = life.directory.names() if args.should_save else []
        asked = [other for other in stored if other != self._transient]
        asked = [name, *asked] if is_asked and name not in asked else asked
        self._transient = None if name in asked else name
        facts = self._epochs.facts(trainer.control) | {
            "version": VERSION,
            "batch_size": trainer.get_total_train_batch_size(args),
            "stopped_by": self._callbacks.settings if self._stopped_early else None,
            "is_transient": self._transient is not None,
            "weights_only": args.save_only_model,
        }

        def fill() -> dict[str, object]:
            write_stock_files(trainer, self._trial)
            best = trainer.state.best_model_checkpoint
            life.retention = _folders.retention(asked, args.save_total_limit, best)
            if not args.should_save:
                return facts
            return facts | self._weights.thinned(life.directory.path(name))

        folder = life.save(
            about=self._origin,
            metrics=_metrics(trainer.state),
            fill=fill,
            skip=life.state.entries.keys() - self._weights.now() if args.save_only_model else (),
            in_step=self._epochs.is_open and trainer.model.training,
        )
        restore_rng(self._saved_rng)
        self._saved_at = step, self._epochs.is_open
        if args.push_to_hub:
            push_checkpoint(trainer, folder)

    def load_best(self) -> None:
        trainer = self._trainer
        folder = trainer.state.best_model_checkpoint
        found = read_model(folder) if Path(folder, TRAINER_INDEX).exists() else None
        if found is None:
            lacking = load_from_files(trainer, folder)
        else:
            tensors, as_built = found
            lacking = self._weights.changed(as_built["model"], "model", since_start=True)
            self._weights.load("model", tensors)
        if lacking:
            self._life.refuse(
                f"The best checkpoint, {folder}, does not hold {lacking[0]}, which has changed "
                "since. Open it with from_pretrained, and turn load_best_model_at_end off"
            )


def _metrics(state: transformers.TrainerState) -> dict[str, float]:
    """Return the numbers that were logged at the current step."""
    logs = (logged for logged in state.log_history if logged.get("step") == state.global_step)
    items = (item for logged in logs for item in logged.items())
    return {name: v for name, v in items if isinstance(v, int | float) and name != "step"}


def _hand_back(callback: Any, manager: Any) -> None:
    callback.jit_manager = manager
    manager.is_checkpoint_requested = False
    callback.on_train_end(None, None, None)  # it puts back the program's handler of SIGTERM
