"""What a kind of state must do."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from netwright._state._inventory import Inventory
from netwright._state._restart import Restart


class Kind(ABC):
    """One kind of state, for one run. It is made once the script has built the entries.

    What `read` gives is stored under `name`, once or for each rank as its leaves turn out to be.
    A checkpoint that lacks the name restores without it.
    """

    name: ClassVar[str]  # begins with "netwright."

    def __init__(self, held: Inventory) -> None:  # noqa: B027
        """Note how things begin, if only changes are to be stored."""

    @abstractmethod
    def read(self, held: Inventory) -> Mapping[str, object]:
        """Return values that an archive holds. Tensors need not be copies."""

    @abstractmethod
    def write(self, held: Inventory, saved: Any, restart: Restart) -> None:
        """Put back what `read` gave. The entries have their state dicts already."""

    def check(self, held: Inventory, saved: Any, restart: Restart) -> None:  # noqa: B027
        """Raise `restart.refusal` if that would go wrong. Nothing has been restored yet."""

    def prepare(self, held: Inventory, saved: Any, restart: Restart) -> None:  # noqa: B027
        """Do what must come before the entries are restored. No rank has refused."""

    def merge(self, own: Any, ranks: Sequence[Any]) -> Any:
        """Return this rank's value on another number of ranks, given what each saved one had."""
        return own


def mean_of(ranks: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Average gradients that the ranks had yet to, so that their next average is as it would be."""
    found = {}
    for name in dict.fromkeys(name for each in ranks for name in each):
        first, *others = (each[name] for each in ranks if name in each)
        is_common = len(others) == len(ranks) - 1 and all(other is first for other in others)
        found[name] = first if is_common else sum(others, first) / len(ranks)
    return found
