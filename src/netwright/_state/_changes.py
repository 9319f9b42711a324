"""A setting that the script builds otherwise than the saved run's did.

A plain value in a container, or in a user's object, may be no setting: a run's id or its start time
differs although nobody has edited the script. The checkpoint's value is the one that is restored,
unless the entry is amended. What the value looks like only decides how the user is told.
"""

import math
import re
import time
from dataclasses import dataclass
from typing import Any

from netwright._state._tree import Keys

Values = dict[Any, Any]
GROUPS = "parameter groups"
FROZEN = "requires_grad"

OF_THE_START = re.compile(
    r"(^|_)(seed|pid|port|host(name)?|resumed?(_from\w*)?|started(_at)?)$"
    r"|(^|_)(start_?time|timestamp)$"
    r"|(run|job|wandb)_?(id|name)$|^_?(id|start|t0)$",
    re.IGNORECASE,
)
OF_THE_RANK = re.compile(r"^_?(local_|global_|node_)?(rank|world_size|num_replicas)$")
_MADE_AT_START = re.compile(
    r"^([/~]|[A-Za-z]:\\)"  # an absolute path
    r"|\d\d[-:_]\d\d[-:_]\d\d"  # a date or a time
    r"|(?=[a-f]*\d)[\da-f]{8}"  # a hash
)
_LONGEST_CHOICE = 8  # a longer list may have been drawn, as a split is
_BLANKS: tuple[object, ...] = None, 0, -1, math.inf, -math.inf, "", []
_DAY = 86_400


@dataclass
class Subject:
    """An object with settings. `path` leads to it, if its state has them by the same names."""

    entry: str
    object: Any
    values: Values
    path: Keys | None = None

    @property
    def is_blank(self) -> bool:
        """Whether the script has filled it with zeros and the like, for a restore to replace."""
        items = (item for item in self.values.items() if item[0] != "class")
        return all(value in _BLANKS or _is_of_the_start(key, value) for key, value in items)


@dataclass
class Change:
    """One setting's two values. For a plain one, `stored` is its dict and key in the checkpoint."""

    place: str
    subject: Subject
    key: Any
    saved: Any
    built: Any
    stored: tuple[Values, object] | None = None

    @property
    def is_expected(self) -> bool:
        """Whether it differs at each start of any script, and needs no mention."""
        return self.stored is not None and _is_of_the_start(self.key, self.built)

    @property
    def is_edit(self) -> bool:
        """Whether somebody has chosen the value. An absolute path may be made at each start."""
        is_choice = _is_choice(self.saved) and _is_choice(self.built)
        return self.stored is None or (is_choice and not self.subject.is_blank)

    def __str__(self) -> str:
        saved = self.saved
        built = self.built
        if self.key == GROUPS:
            saved = [group for group in self.saved if group not in self.built] or self.saved
            built = [group for group in self.built if group not in self.saved] or self.built
        return f"{self.place}: {self.key} was {saved!s:.300}, and is now {built!s:.300}"


def _is_of_the_start(key: object, value: object) -> bool:
    is_now = isinstance(value, int | float) and time.time() - _DAY < value <= time.time()
    return is_now or bool(OF_THE_START.search(str(key)))


def _is_choice(value: object) -> bool:
    if isinstance(value, list):
        return len(value) <= _LONGEST_CHOICE and all(map(_is_choice, value))
    return not (isinstance(value, str) and _MADE_AT_START.search(value))
