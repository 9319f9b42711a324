"""What a target is: all that an export knows of the place where its file will run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

Fusion = Callable[[ir.Model], None]
"""Rewrites a model in place into one that computes the same, but for rounding."""


@dataclass(frozen=True, kw_only=True)
class Target:
    """Schemes and the search ask a target these things, and know none by name."""

    name: str
    # Its fast kernels, of MatMulInteger, QLinearConv and MatMulNBits.
    kernels: frozenset[str]
    # The time of a multiply-add in integers, over that of one in float32.
    integer_cost: float
    # What is done to a quantised model, by what is optimised.
    fusions: Mapping[str, Sequence[Fusion]]
    # It finds integer layers by the QuantizeLinear and DequantizeLinear around float ones.
    needs_qdq: bool = False
    # Whether a file may hold float16 or int16 tensors that its source lacks.
    has_16_bit_types: bool = True
    # The bytes that a loaded model must fit in.
    memory: int | None = None
    # Its files are downloaded, so the report gives their compressed size.
    is_downloaded: bool = False
