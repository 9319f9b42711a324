"""The part of a run that an Accelerator keeps to itself."""

from collections.abc import Mapping
from typing import Any

from accelerate import Accelerator


class AcceleratorProgress:
    """An entry for `nw.Checkpointer`: the place in `accumulate`, and the loss scale if any.

    >>> from accelerate import Accelerator
    >>> progress = nw.integrations.transformers.AcceleratorProgress(Accelerator(cpu=True))
    >>> progress.state_dict()
    {'step': 0, 'scaler': None}
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator

    @property
    def restored(self) -> list[object]:
        """What the search for omissions is to count as saved."""
        return [self._accelerator.scaler]

    def state_dict(self) -> dict[str, Any]:
        """Return the count of batches, and the scaler's state."""
        scaler = self._accelerator.scaler
        return {"step": self._accelerator.step, "scaler": scaler and scaler.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`."""
        self._accelerator.step = state["step"]
        if state["scaler"] and self._accelerator.scaler is not None:
            self._accelerator.scaler.load_state_dict(state["scaler"])
