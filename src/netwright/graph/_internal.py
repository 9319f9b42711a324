"""The private names that other packages may use."""

from netwright.graph._compare import Difference, differences
from netwright.graph._dialect import Dialect, dialect_of
from netwright.graph._divergence import Divergence, divergence
from netwright.graph._summary import find_tensors, operator_counts, summary, verify

__all__ = [
    "Dialect",
    "Difference",
    "Divergence",
    "dialect_of",
    "differences",
    "divergence",
    "find_tensors",
    "operator_counts",
    "summary",
    "verify",
]
