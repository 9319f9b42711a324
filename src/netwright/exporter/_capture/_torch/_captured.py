"""What capturing a module gives."""

from typing import NamedTuple

import numpy as np

from netwright.graph import Net


class Captured(NamedTuple):
    """The module as a net, the samples as that net's feeds, and notes for the report."""

    net: Net
    batches: list[dict[str, np.ndarray]]
    notes: list[str]
