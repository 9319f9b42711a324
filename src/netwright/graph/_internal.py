"""The private names that other packages may use."""

from netwright.graph._compare import differences, first_divergence
from netwright.graph._dialect import Dialect, dialect_of
from netwright.graph._survey import operator_counts, survey, verify

__all__ = [
    "Dialect",
    "dialect_of",
    "differences",
    "first_divergence",
    "operator_counts",
    "survey",
    "verify",
]
