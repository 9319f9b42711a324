"""The private names of Transformers and Accelerate. Importing this loads neither."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

NAMES: list[str] = []

# The Trainer

TRAINER_METHODS = (
    *("_init_training_state", "_prepare_for_training", "_run_epoch", "_maybe_log_save_evaluate"),
    *("_save", "_save_checkpoint", "_save_optimizer_and_scheduler", "_save_scaler"),
    *("_save_rng_state", "_load_optimizer_and_scheduler", "_load_scaler", "_load_rng_state"),
    *("_load_from_checkpoint", "_load_best_model", "_push_from_checkpoint", "_get_output_dir"),
    *("_get_train_sampler", "_remove_unused_columns", "_get_collator_with_removed_columns"),
    *("set_initial_training_values", "get_total_train_batch_size"),
)
_ATTRIBUTES = "_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_train_batch_size"
NAMES += [f"transformers:Trainer.{name}" for name in (*TRAINER_METHODS, *_ATTRIBUTES)]
NAMES += ["transformers:PreTrainedModel._is_hf_initialized"]

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


class TrainerEvents(Protocol):
    """What takes part in one call of `train`. A callable argument does what the stock code does."""

    def first_position(self, stock: tuple[int, int], per_epoch: int) -> tuple[int, int]:
        """Return the epoch to begin with, and how many of its batches have been trained on."""

    def prepared(self) -> None:
        """The optimizer and the scheduler exist, and no callback has been called."""

    def epoch_offset(self, epoch: int, *, is_resumed: bool) -> int:
        """An epoch's batches are about to be drawn. Return what to add to its number."""

    def between_steps(self, log_save_evaluate: Callable[[], None]) -> None:
        """A step or an epoch has ended."""

    def save(self) -> None: ...

    def load_best(self) -> None: ...


class TrainerHooks(_Trainer):  # type: ignore[misc]
    """A mixin that turns the Trainer's private methods into `TrainerEvents`."""

    _events: TrainerEvents
    _after_save: Callable[[str], None]

    def _init_training_state(self, max_steps: int, per_epoch: int, *rest: Any) -> tuple[int, int]:
        stock = super()._init_training_state(max_steps, per_epoch, *rest)
        return self._events.first_position(stock, per_epoch)

    def _prepare_for_training(self, *args: object, **kwargs: object) -> object:
        prepared = super()._prepare_for_training(*args, **kwargs)
        self._events.prepared()
        return prepared

    def _run_epoch(self, *, epoch: int, epochs_trained: int, **rest: object) -> None:
        is_resumed = epoch == epochs_trained and bool(rest["steps_trained_in_current_epoch"])
        offset = self._events.epoch_offset(epoch, is_resumed=is_resumed)
        super()._run_epoch(epoch=epoch + offset, epochs_trained=epochs_trained + offset, **rest)

    def _maybe_log_save_evaluate(self, *args: object, **kwargs: object) -> None:
        stock = functools.partial(super()._maybe_log_save_evaluate, *args, **kwargs)
        self._events.between_steps(stock)

    def _save_checkpoint(self, *_: object, **__: object) -> None:
        self._events.save()

    def _load_best_model(self) -> None:
        self._events.load_best()

    def _held_by_the_archive(self, *_: object) -> None:
        """Replace the stock methods that write a pickle, or read what they wrote."""

    _save_optimizer_and_scheduler = _save_scaler = _save_rng_state = _held_by_the_archive
    _load_optimizer_and_scheduler = _load_scaler = _load_rng_state = _held_by_the_archive

    def _load_from_checkpoint(self, *args: object, **kwargs: object) -> None:
        if not self.is_in_train:
            super()._load_from_checkpoint(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: object = None) -> None:
        from transformers import PreTrainedModel

        # `save_pretrained` writes on rank 0 alone, whatever the Trainer asks for.
        on_each_node = {"should_save_on_this_rank": lambda _, asked: asked}
        is_needed = self.args.save_on_each_node
        with overridden(PreTrainedModel, **on_each_node if is_needed else {}):
            super()._save(output_dir, state_dict)
        self._after_save(output_dir or self.args.output_dir)


@contextmanager
def overridden(owner: object, **values: object) -> Iterator[None]:
    """Give an object's attributes other values for a while. One that it lacks is passed over."""
    before = {name: getattr(owner, name) for name in values if hasattr(owner, name)}
    try:
        for name in before:
            setattr(owner, name, values[name])
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


def write_stock_files(trainer: Any, trial: object) -> None:
    """Write a checkpoint's folder as the stock code does, but prune and upload nothing."""
    with overridden(trainer.args, save_total_limit=None, push_to_hub=False):
        super(TrainerHooks, trainer)._save_checkpoint(trainer.model_wrapped, trial)


def load_stock_weights(trainer: Any, folder: str) -> None:
    super(TrainerHooks, trainer)._load_from_checkpoint(folder)


def push_checkpoint(trainer: Any, folder: str) -> None:
    trainer._push_from_checkpoint(folder)


def run_folder(trainer: Any, trial: object) -> str:
    return str(trainer._get_output_dir(trial=trial))


def without_unused_columns(trainer: Any, collator: Any, *, is_table: bool) -> tuple[Any, Any]:
    """Return the training data and its collator. One of them drops what the model cannot take."""
    dataset = trainer.train_dataset
    if is_table:
        return trainer._remove_unused_columns(dataset, description="Training"), collator
    return dataset, trainer._get_collator_with_removed_columns(collator, description="Training")


def train_sampler(trainer: Any, dataset: object) -> Any:
    return trainer._get_train_sampler(dataset)


def train_batch_size(trainer: Any) -> int:
    return int(trainer._train_batch_size)


def running_loss(trainer: Any) -> tuple[float, int]:
    """Return the sum of the losses since their mean was last logged, and the step of that."""
    return trainer._tr_loss.item(), trainer._globalstep_last_logged


def continue_running_loss(trainer: Any, total: float, logged: int) -> None:
    trainer._tr_loss += total
    trainer._total_loss_scalar -= total  # that total is of this process's steps
    trainer._globalstep_last_logged = logged


def is_pretrained(parameter: object) -> bool:
    """Say whether `from_pretrained` read a parameter from a file."""
    return bool(getattr(parameter, "_is_hf_initialized", False))


# Export

NAMES += [
    "transformers:PreTrainedModel._can_set_attn_implementation",
    "transformers:PreTrainedModel._supports_sdpa",
    "accelerate:Accelerator._original_forward",
    "accelerate.hooks:ModelHook._old_forward",
]


def can_set_attention(model: Any) -> bool:
    return bool(model._can_set_attn_implementation())


def supports_sdpa(model: Any) -> bool:
    return bool(model._supports_sdpa)


def unwrap_forward(layer: Any) -> None:
    """Drop the wrapper that Accelerate puts around `forward`, for autocast or for devices."""
    if vars(layer).keys() & {"_original_forward", "_old_forward"}:
        vars(layer).pop("forward", None)
