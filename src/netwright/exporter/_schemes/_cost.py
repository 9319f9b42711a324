"""The modelled time of float layers, against which a scheme's own time is counted."""

import math

from netwright.exporter._schemes._weights import Weight
from netwright.exporter._schemes._workload import Workload

_MULTIPLY_ADDS_A_SECOND = 4e10
_BYTES_A_SECOND = 1.5e10


def float_time(weight: Weight, workload: Workload) -> float:
    """Return the seconds that the nodes which read a float weight take in a typical call."""
    seconds = 0.0
    for use in weight.uses:
        outputs = math.prod(workload.shape(use.node.outputs[0]) or (weight.rows,))
        if use.node in weight.lookups:
            seconds += outputs * weight.tensor.dtype.itemsize / _BYTES_A_SECOND
        else:
            computing = outputs * weight.columns / _MULTIPLY_ADDS_A_SECOND
            seconds += max(computing, weight.tensor.nbytes / _BYTES_A_SECOND)
    return seconds
