"""What the caller asks of an export."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from netwright.exporter._search._metrics import MetricFunction


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each is as for `nw.export`."""

    max_error: float | None
    bits: int | None
    optimize: str
    target: str
    metric: MetricFunction | Literal["accuracy"] | None
    labels: Iterable[Any] | None
    outputs: Sequence[str] | None
    exclude: Sequence[str]
    dynamic_shapes: object
    opset: int | None
