"""Run a block under seeded torch, NumPy and `random` RNGs, and put the caller's back."""

import random
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

import numpy as np
import torch

from netwright._private.numpy import spare_normal
from netwright.data._digest import digest
from netwright.data._order import Key, derive_keys

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# The states of Python's RNG and torch's two, NumPy's bit generator and its spare normal deviate.
_Snapshot = tuple[tuple[object, ...], torch.Tensor, Any, np.random.BitGenerator, dict[str, object]]


class Seeder:
    """Calls functions under global RNGs that are seeded from a key.

    Args:
        extra: One of torch's RNGs to seed and restore besides the global ones.
    """

    def __init__(self, extra: torch.Generator | None = None) -> None:
        self._extra = extra
        self._numpy = np.random.MT19937(0)
        self._paused: _Snapshot | None = None

    def call(self, key: Key | None, function: Callable[[*Arguments], T], *args: *Arguments) -> T:
        """Return `function(*args)` seeded by `key`, if given, and put the caller's RNGs back."""
        callers = self._snapshot()
        try:
            if key:
                self.seed(key)
            return function(*args)
        finally:
            self._install(callers)

    def resume(self, function: Callable[[*Arguments], T], *args: *Arguments) -> T:
        """Inside a `call`, run a function under the RNGs as they were paused, and pause them."""
        if self._paused is not None:
            self._install(self._paused)
        result = function(*args)
        self.pause()
        return result

    def pause(self) -> None:
        self._paused = self._snapshot()

    def seed(self, key: Key) -> None:
        seeds = derive_keys(*key)
        random.seed(seeds[0])
        np.random.set_bit_generator(self._numpy)  # type: ignore[attr-defined, unused-ignore]
        np.random.seed(seeds[1] >> 32)
        # torch.manual_seed also queues work for every accelerator, at a hundred times the cost.
        torch.default_generator.manual_seed(seeds[2])
        if self._extra:
            self._extra.manual_seed(seeds[3])

    def _snapshot(self) -> _Snapshot:
        return (
            random.getstate(),
            torch.default_generator.get_state(),
            self._extra and self._extra.get_state(),
            np.random.get_bit_generator(),  # type: ignore[attr-defined, unused-ignore]
            spare_normal(),
        )

    def _install(self, snapshot: _Snapshot) -> None:
        python, torchs, extra, numpy, spare = snapshot
        random.setstate(python)
        torch.default_generator.set_state(torchs)
        if self._extra:
            self._extra.set_state(extra)
        np.random.set_bit_generator(numpy)  # type: ignore[attr-defined, unused-ignore]
        if spare["has_gauss"] or spare["gauss"]:
            np.random.set_state({**numpy.state, **spare})

    def fingerprint(self) -> object:
        """Return something that changes whenever a global RNG is drawn from."""
        python, *torchs, numpy, spare = self._snapshot()
        return python, digest([torchs, numpy.state, spare])
