"""The ranks of a run: who they are, their collectives, and sums in a fixed order."""

from netwright.parallel._accumulate import accumulate
from netwright.parallel._clip import clip_grad_norm_
from netwright.parallel._step import Step

__all__ = ["Step", "accumulate", "clip_grad_norm_"]
