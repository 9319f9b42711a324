"""What the caller asks of an export."""

from collections.abc import Sequence
from dataclasses import dataclass

from netwright.exporter._search._propose import Goal


@dataclass(frozen=True)
class Options:
    """Each is as for `nw.export`. The goal gets its metric once the kind of model is known."""

    goal: Goal
    metric: object
    labels: object
    outputs: Sequence[str] | None
    dynamic_shapes: object
    opset: int | None
