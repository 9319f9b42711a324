"""What a scheme is: one way to store a weight, and to compute with it.

The search asks a scheme for its formats, their costs and their errors, and never looks further
inside. Every answer must follow from the model and the samples alone, never from a stopwatch or
from this processor, so that the same call gives the same bytes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir

from netwright._onnx.tensors import dtype_name
from netwright.exporter._schemes._cost import float_time
from netwright.exporter._schemes._weights import Statistic, Weight
from netwright.exporter._schemes._workload import Workload


@dataclass(frozen=True)
class Format:
    """One setting of a scheme. A scheme with more to choose subclasses this."""

    scheme: Scheme
    bits: int
    block: int = 0  # how many elements share a scale; 0 for floats


Plan = Mapping[Weight, Format]  # a weight that is not in it stays as it is


class Description(NamedTuple):
    """What the report says of a quantised weight."""

    precision: str  # such as "int4 in blocks of 32"
    size: int
    computes_in: str  # such as "int8"


@dataclass(frozen=True)
class Quantised(ABC):
    """A weight's codes and scales in one format."""

    weight: Weight
    format: Format

    @abstractmethod
    def describe(self) -> Description: ...

    def stand_in(self) -> np.ndarray | None:
        """Return a float weight with the same error, if there is one.

        The search feeds it to a session that is loaded already, which is far quicker than
        rewriting the graph.
        """
        return None

    def notes(self) -> Iterable[str]:
        return ()

    @property
    def float_name(self) -> str:
        return dtype_name(self.weight.tensor)


class Scheme(ABC):
    """One instance serves one export."""

    kernel: ClassVar[str | None] = None  # a target that lacks it is not offered the scheme
    opset = 0  # a model with an older one is converted, if a plan uses the scheme
    stand_in_is_exact: ClassVar[bool] = False  # else whole plans are tried as rewritten graphs
    # Schemes whose `losses` have the same unit name it, and one probe serves them all.
    loss_unit: ClassVar[str | None] = None
    # It is useless without statistics, so a lone batch calibrates, with none left to validate.
    requires_samples: ClassVar[bool] = False

    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    @property
    def worth_of_size(self) -> float:
        """For speed, all of a model's float bytes count as this share of its float time."""
        return 0.05

    @classmethod  # noqa: B027
    def prepare(cls, model: ir.Model) -> None:
        """Rewrite the float model into an equivalent one, before its weights are found."""

    @abstractmethod
    def formats(self, weight: Weight) -> Sequence[Format]:
        """Return what a search may choose for a weight: nothing, if the scheme does not fit it."""

    @abstractmethod
    def fixed(self, weight: Weight, bits: int) -> Format | None:
        """Return the format for `bits=`. The first listed scheme that has one is used."""

    @abstractmethod
    def size(self, weight: Weight, format: Format) -> int:
        """Return about how many bytes the weight takes, its nodes included."""

    def time(self, weight: Weight, format: Format) -> float:
        """Return the modelled seconds of the weight's nodes, whatever their neighbours choose."""
        return float_time(weight, self.workload)

    def memory(self, weight: Weight, format: Format) -> int:
        """Return about how many bytes the weight takes once the file is loaded."""
        return self.size(weight, format)

    def overhead(self, plan: Plan) -> float:
        """Return the modelled seconds that depend on neighbours, such as a chain's conversions."""
        return 0.0

    def chains(self, plan: Plan) -> Iterable[Collection[Weight]]:
        """Return the groups of a plan's weights that share their overhead."""
        return ()

    @property
    def has_overhead(self) -> bool:
        return type(self).overhead is not Scheme.overhead

    def needs(self, weight: Weight, formats: Sequence[Format]) -> Iterable[Statistic]:
        """Return the statistics to gather. `weight.statistic(kind)` has them from then on."""
        return ()

    def notes(self, weights: Sequence[Weight]) -> Iterable[str]:
        """Tell the user what would let the scheme take more of these weights."""
        return ()

    @abstractmethod
    def losses(self, weight: Weight, formats: Sequence[Format]) -> np.ndarray:
        """Return the squared error that each format adds to the layer's output, up to one factor.

        The search finds that factor by running the model with one of the formats.
        """

    def unprobed_losses(self, weight: Weight, formats: Sequence[Format]) -> np.ndarray:
        """Return, in the same unit, what each format adds that its `stand_in` does not show."""
        return np.zeros(len(formats))

    @abstractmethod
    def quantise(self, weight: Weight, format: Format) -> Quantised: ...

    @abstractmethod
    def rewrite(self, model: ir.Model, chosen: Sequence[Quantised]) -> None:
        """Make a copy of the model use all that a plan has of this scheme, in place.

        Schemes take turns, in the order of their list. A `Weight` points into the original model,
        so find its nodes and tensors in the copy by their names.
        """
