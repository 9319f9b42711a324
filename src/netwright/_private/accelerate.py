"""The private names of Accelerate."""

from typing import Any

NAMES = [
    "accelerate.accelerator:Accelerator._is_accelerate_prepared",
    "accelerate.state:GradientState._add_dataloader",
    "accelerate.state:GradientState._remove_dataloader",
]


class Prepared:
    """A loader that `Accelerator.prepare` hands back as it is, and that knows when it has."""

    _was_prepared: bool

    @property
    def _is_accelerate_prepared(self) -> bool:
        self._was_prepared = True
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass


class LastBatch:
    """Has `gather_for_metrics` keep only so many samples, until `close`."""

    end_of_dataloader = True

    def __init__(self, samples: int) -> None:
        from accelerate.state import GradientState

        self.remainder = samples
        self._state: Any = GradientState()
        self._state._add_dataloader(self)
        self._options = self._state.plugin_kwargs  # `accumulate` is to count as it did
        self._state.plugin_kwargs = self._options | {"sync_with_dataloader": False}

    def close(self) -> None:
        self._state._remove_dataloader(self)
        self._state.plugin_kwargs = self._options
