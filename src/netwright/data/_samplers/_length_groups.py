"""The order of Transformers' `group_by_length`, as a sampler that any number of ranks can share.

On one rank it is the order that their own sampler gives in our loader, so a state that was saved
with that one continues here.
"""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike

from netwright.data._checks import valid_seed, whole_number, whole_numbers
from netwright.data._order import Indices, derive_keys
from netwright.data._samplers._sampler import Sampler, fingerprint
from netwright.data._samplers._token_batches import longest_first


class LengthGroupedSampler(Sampler[int]):
    """Shuffles the items, then sorts each stretch of up to 50 optimizer steps by length.

    Args:
        lengths: The length of each item.
        step_size: The samples that all ranks together take for one optimizer step.
        seed: The loader's seed.
        rank: Which of the ranks this sampler serves.
        world_size: How many ranks share each epoch.
    """

    _kind = "LengthGroupedSampler"

    def __init__(
        self, lengths: ArrayLike, step_size: int, *, seed: int, rank: int, world_size: int
    ) -> None:
        self._lengths = whole_numbers("lengths", lengths, "item")
        super().__init__(len(self._lengths), rank, world_size, pad=True)
        self._step_size = whole_number("step_size", step_size, 1)
        self._seed = valid_seed(seed)
        self._fingerprint = fingerprint(self._lengths, f"largest {self._lengths.max(initial=0)}")
        self._cached: tuple[int, Indices] | None = None

    def _identity(self) -> dict[str, object]:
        return {"kind": self._kind, "lengths": self._fingerprint, "step_size": self._step_size}

    def _adopt(self, saved: Mapping[str, object], position: int, owner: str) -> None:
        was_theirs = saved.get("kind") == self._kind and saved.get("world_size") == 1
        super()._adopt({**self._identity(), **saved} if was_theirs else saved, position, owner)

    def _order(self, epoch: int, positions: Indices) -> Indices:
        seed = derive_keys("sampler", self._seed, epoch, "open")[2]  # as `Reading` seeds torch
        if self._cached is None or self._cached[0] != seed:
            self._cached = seed, self._whole_order(torch.Generator().manual_seed(seed))
        return self._cached[1][positions]

    def _whole_order(self, generator: torch.Generator) -> Indices:
        order: Indices = torch.randperm(self._size, generator=generator, device="cpu").numpy()
        stretch = self._step_size * min(max(1, self._size // (4 * self._step_size)), 50)
        for start in range(0, self._size, stretch):
            part = order[start : start + stretch]
            part[:] = part[longest_first(self._lengths[part])]
        # The longest item comes first, so that a run which cannot fit it fails at once.
        longest = int(np.argmax(self._lengths[order[::stretch]])) * stretch
        order[[0, longest]] = order[[longest, 0]]
        return order
