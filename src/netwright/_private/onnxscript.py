"""The private names of ONNX Script."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from onnxscript import rewriter
from onnxscript.rewriter.rules.common import (
    _fuse_relus_clips,
    _min_max_to_clip,
    _no_op,
    _redundant_scatter_nd,
)

NAMES = [
    "onnxscript.rewriter:_DEFAULT_REWRITE_RULES",
    "onnxscript.rewriter.rules.common._fuse_relus_clips:rules",
    "onnxscript.rewriter.rules.common._min_max_to_clip:rules",
    "onnxscript.rewriter.rules.common._no_op:rules",
    "onnxscript.rewriter.rules.common._redundant_scatter_nd:rules",
]


@contextmanager
def sound_rules(no_ops: Sequence[Any]) -> Iterator[None]:
    """Have the optimiser remove only `no_ops`, and leave clips and scatters alone.

    Its own rules take 1e-8 for 0, and so drop the epsilon that keeps a divisor from zero. Those for
    clips give the bounds of different clips one name, and those for scatters forget to accumulate.
    """
    before = rewriter._DEFAULT_REWRITE_RULES
    kinds = _no_op, _min_max_to_clip, _fuse_relus_clips, _redundant_scatter_nd
    unsound = {rule for kind in kinds for rule in kind.rules}
    rewriter._DEFAULT_REWRITE_RULES = (*no_ops, *(rule for rule in before if rule not in unsound))
    try:
        yield
    finally:
        rewriter._DEFAULT_REWRITE_RULES = before
