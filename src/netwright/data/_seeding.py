"""Run a block under seeded torch, NumPy and `random` RNGs, and put the caller's back."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar, TypeVarTuple

import numpy as np
import torch

from netwright._private.numpy import spare_normal
from netwright.data._digest import digest
from netwright.data._order import Key, derive_keys

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class _Snapshot(NamedTuple):
    python: tuple[object, ...]
    torch: list[torch.Tensor]
    numpy: np.random.BitGenerator
    spare_normal: dict[str, object]  # which a swap of bit generators discards


class Seeder:
    """Calls functions under global RNGs that are seeded from a key.

    Args:
        extra: RNGs to seed and restore besides the global ones.
    """

    def __init__(self, extra: Sequence[torch.Generator] = ()) -> None:
        # torch.manual_seed also queues work for every accelerator, at a hundred times the cost.
        self._torch = [torch.default_generator, *extra]
        self._numpy = np.random.MT19937(0)
        self._paused: _Snapshot | None = None

    def call(self, key: Key, function: Callable[[*Arguments], T], *args: *Arguments) -> T:
        """Return `function(*args)`, whose random numbers depend on `key` alone."""
        callers = self._snapshot()
        try:
            self.seed(key)
            return function(*args)
        finally:
            self._install(callers)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Run a block under the RNGs as the last such block left them. It may call `seed`."""
        callers = self._snapshot()
        try:
            if self._paused is not None:
                self._install(self._paused)
            yield
            self.pause()
        finally:
            self._install(callers)

    def pause(self) -> None:
        """Note the RNGs as they are, for the next `resumed` block."""
        self._paused = self._snapshot()

    def seed(self, key: Key) -> None:
        python_seed, numpy_seed, *torch_seeds = derive_keys(*key)
        random.seed(python_seed)
        np.random.set_bit_generator(self._numpy)  # type: ignore[attr-defined]
        np.random.seed(numpy_seed >> 32)
        for generator, seed in zip(self._torch, torch_seeds, strict=False):
            generator.manual_seed(seed)

    def _snapshot(self) -> _Snapshot:
        return _Snapshot(
            random.getstate(),
            [generator.get_state() for generator in self._torch],
            np.random.get_bit_generator(),  # type: ignore[attr-defined]
            spare_normal(),
        )

    def _install(self, snapshot: _Snapshot) -> None:
        random.setstate(snapshot.python)
        for generator, state in zip(self._torch, snapshot.torch, strict=True):
            generator.set_state(state)
        np.random.set_bit_generator(snapshot.numpy)  # type: ignore[attr-defined]
        if snapshot.spare_normal["has_gauss"] or snapshot.spare_normal["gauss"]:
            np.random.set_state({**snapshot.numpy.state, **snapshot.spare_normal})

    def fingerprint(self) -> object:
        """Return something that changes whenever a global RNG is drawn from."""
        python, torchs, numpy, spare = self._snapshot()
        return python, digest([torchs, numpy.state, spare])
