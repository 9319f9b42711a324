"""The private names that other packages may use."""

from netwright.check._check import Report, check

__all__ = ["Report", "check"]
