"""Translate `scaled_dot_product_attention` so that a query with no key to attend to gives zeros.

PyTorch gives zeros there, as for each left pad of a causal model. Torch's own translation gives an
average of all values, or NaN, which the next layer spreads to the real tokens.
"""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

_FIRST_OPSET_WITH_ATTENTION = 23

op: Any = opset18  # typed for eager tensors, though it takes a graph's values while torch exports


def translations(opset: int) -> dict[Callable[..., object], Callable[..., object]]:
    if opset >= _FIRST_OPSET_WITH_ATTENTION:
        return {}
    return {torch.ops.aten.scaled_dot_product_attention.default: _attention}


def _attention(
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    attn_mask: ir.Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> object:
    result = aten_scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )
    if attn_mask is None:
        return result
    is_boolean = attn_mask.dtype == ir.DataType.BOOL
    hidden = op.Constant(value_float=0.0 if is_boolean else -torch.inf)
    best = op.ReduceMax(op.Cast(attn_mask, to=ir.DataType.FLOAT), op.Constant(value_ints=[-1]))
    zero = op.Constant(value=ir.tensor(0.0, dtype=query.dtype))
    return op.Where(op.Equal(best, hidden), zero, result)


MISTRANSLATED_IN_SCRIPTS: set[str] = set()
