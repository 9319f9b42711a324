"""Where a run stands among the Trainer's epochs, which the count of steps does not tell."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import transformers
from transformers.trainer_utils import has_length

from netwright.data import DataLoader
from netwright.data._internal import Sampler


class _Epochs(transformers.TrainerCallback):
    """Knows whether an epoch is under way, and starts a run once the other callbacks have begun.

    It comes last, so a restore undoes what their `on_train_begin` did a second time, and within
    an epoch what their `on_epoch_begin` did.

    Attributes:
        number: That of the current epoch, which for a stream is not the Trainer's.
        began: The step before its first.
        offset: How far `number` is ahead of the Trainer's.
    """

    def __init__(self) -> None:
        self.is_open = False
        self.number = self.began = self.offset = 0
        self.start: Callable[[], None] | None = None

    def on_train_begin(self, *_: object, **__: object) -> None:
        if not self.is_open:
            self._start_once()

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        self._start_once()
        self.is_open = True

    def on_epoch_end(self, *_: object, **__: object) -> None:
        self.is_open = False

    def facts(self, control: transformers.TrainerControl) -> dict[str, object]:
        return {
            "epoch": self.number,
            "epoch_began": self.began,
            "epoch_cut": control.should_epoch_stop,
            "in_epoch": self.is_open,
        }

    def resume(self, facts: Mapping[str, Any], step: int, per_epoch: int | None) -> tuple[int, int]:
        """Go back to `facts`. Return the Trainer's epoch, and how many of its steps are taken."""
        self.is_open = facts["in_epoch"]
        epoch = facts["epoch"]
        if per_epoch is None:
            # The Trainer takes a stream to be in its first epoch, however often it has ended.
            self.offset = epoch + (not self.is_open)
            return 0, step
        # A callback may have cut epochs short.
        began = facts.get("epoch_began", epoch * per_epoch)
        taken = per_epoch if facts.get("epoch_cut") else step - began
        if taken == per_epoch and not self.is_open:
            return epoch + 1, 0
        self.began = step - taken
        return epoch, taken

    def _start_once(self) -> None:
        start = self.start
        self.start = None
        if start is not None:
            start()


Epochs = _Epochs  # a stored run that stopped early names its callbacks by their classes


def skip_to(loader: DataLoader[object], epoch: int, batches: int, world_size: int) -> None:
    """Put a loader where an adopted run stands. A stream is read up to there."""
    loader.set_epoch(epoch)
    if isinstance(loader.sampler, Sampler) and has_length(loader):
        position = batches * (loader.batch_size or 1) * world_size
        moved = {"position": position, "batch_index": batches - 1}
        moved["batches"] = epoch * len(loader) + batches
        loader.load_state_dict(loader.state_dict() | moved)
        return
    while batches and (drawn := sum(1 for _ in itertools.islice(loader, batches))):
        batches -= drawn
    loader.load_state_dict(loader.state_dict())
