"""For speed, how a weight is stored whose layer still computes in floats.

It is `Folded`, but never slower than float32. Time was asked for, so a search spends little of the
budget on bytes: it shrinks only tables, which are often most of a file, and only to 8 or 16 bits.
"""

from collections.abc import Sequence

from netwright.exporter._schemes._codes import FOLDING_LIMIT
from netwright.exporter._schemes._cost import unpacking_share
from netwright.exporter._schemes._folded import Folded
from netwright.exporter._schemes._scheme import Format
from netwright.exporter._schemes._weights import Weight

_UNNOTICED = 0.1  # of the model's time


class FloatSpeed(Folded):
    def formats(self, weight: Weight) -> Sequence[Format]:
        is_folded = weight.tensor.nbytes <= FOLDING_LIMIT  # or else dequantised at every call
        if not weight.lookups or not (is_folded or self.keeps_packed(weight)):
            return []
        whole = (0, weight.columns)
        return [f for f in super().formats(weight) if f.bits in (8, 16) and f.block in whole]

    def keeps_packed(self, weight: Weight) -> bool:
        is_table = len(weight.lookups) == len(weight.uses)
        return is_table and unpacking_share(self.workload) < _UNNOTICED
