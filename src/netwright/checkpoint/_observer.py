"""The one hook through which another program watches a run."""

import os
import pkgutil
from collections.abc import Callable, Collection, Mapping
from typing import Protocol

from netwright._state._internal import RunState
from netwright.parallel._internal import Group

OBSERVER = "NETWRIGHT_OBSERVER"  # names, as "module:attribute", what makes one for a directory


class Observer(Protocol):
    """Gives the run another directory, and decides when it saves. Any call may end the process."""

    directory: str

    def start(
        self,
        state: RunState,
        group: Group,
        steps: int,
        others: Mapping[str, object] | None,
        *,
        skip: Collection[str],
    ) -> None: ...

    def step(self, steps: int, save: Callable[[], None], epoch: int | None) -> None: ...

    def saved(self) -> None:
        """The script has called `save()` between two steps."""

    def skipped(self, what: str, cause: str) -> None:
        """The script has changed something after a save, which a resume would not repeat."""

    def finish(self, steps: int) -> None: ...


def observer_of(directory: str) -> Observer | None:
    name = os.environ.get(OBSERVER)
    return pkgutil.resolve_name(name)(directory) if name else None
