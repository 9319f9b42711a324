"""Stage 2: the ways to store and compute a weight. A new one is a file, and a line here."""

from netwright.exporter._schemes._blocked import Blocked
from netwright.exporter._schemes._floats import FloatSpeed
from netwright.exporter._schemes._folded import Folded
from netwright.exporter._schemes._integer._conv import IntegerConv
from netwright.exporter._schemes._integer._matmul import Normalised, PerToken
from netwright.exporter._schemes._scheme import Scheme

# By what is optimised. For `bits=`, the first scheme that fits a weight is used.
SCHEMES: dict[str, list[type[Scheme]]] = {
    "size": [Folded],
    "speed": [
        IntegerConv,
        Blocked,
        PerToken,
        Normalised,
        FloatSpeed,
    ],
}
