"""Fuse a decoder's attention and its cache into ONNX Runtime's MultiHeadAttention.

A step of decoding does so little in each node that their number counts. GroupQueryAttention would
save a few more, but it reads the cache once for each query head. So the query heads of a group stay
stacked along the length, as they were traced.
"""

from typing import NamedTuple

import onnx_ir as ir

from netwright._onnx.rewrite import Rewriter
from netwright._onnx.walk import constant_of
from netwright.exporter._fusions._patterns import inputs_of, joined, source_of
from netwright.exporter._fusions._rotary import Rotary, rotation_of

_SWAP = 0, 2, 1, 3  # between [batch, length, heads, width] and [batch, heads, length, width]


class _Attention(NamedTuple):
    """All are [batch, heads or groups, length, width], but for the mask."""

    query: ir.Value
    keys: ir.Value  # the cached ones, and then the new
    values: ir.Value
    mask: ir.Value
    scale: float


def fuse_attention(model: ir.Model) -> None:
    results = (node.outputs[0] for node in model.graph)
    if not (found := {result: own for result in results if (own := _attention(result))}):
        return
    with Rewriter(model) as op:
        rotary = Rotary(op)
        for result, attention in found.items():
            _fuse(op, rotary, result, attention)


def _fuse(op: Rewriter, rotary: Rotary, result: ir.Value, attention: _Attention) -> None:
    heads, width = _sizes(attention.query)
    groups = _sizes(attention.keys)[0]
    past_keys, keys = joined(attention.keys, -2)
    past_values, values = joined(attention.values, -2)
    query = _merged(op, rotary, attention.query)
    if heads > groups:
        query = op.Reshape(query, [0, -1, groups, heads // groups, width])
        query = op.Reshape(op.Transpose(query, perm=[0, 3, 1, 2, 4]), [0, -1, groups * width])
    mixed, *cache = op.node(
        "MultiHeadAttention",
        *(query, _merged(op, rotary, keys), _merged(op, rotary, values)),
        *(None, None, attention.mask, past_keys, past_values),
        num_heads=groups,
        scale=attention.scale,
        _outputs=3,
        _domain="com.microsoft",
    ).outputs
    op.declare(mixed, ir.DataType.FLOAT)
    if heads > groups:
        mixed = op.Reshape(mixed, [0, heads // groups, -1, groups, width])
        mixed = op.Reshape(op.Transpose(mixed, perm=[0, 2, 3, 1, 4]), [0, -1, heads * width])
    for old, new in zip((result, attention.keys, attention.values), (mixed, *cache), strict=True):
        op.replace(old, new)


def _merged(op: Rewriter, rotary: Rotary, value: ir.Value) -> ir.Value:
    """Return [batch, heads, length, width] as [batch, length, heads * width]."""
    if rotation := rotation_of(value):
        return rotary.apply(_merged(op, rotary, rotation.value), rotation)
    apart = source_of(value, "Transpose", perm=_SWAP)
    whole = source_of(apart, "Reshape")
    if apart and whole and _is_merged(whole, apart):
        return whole
    return op.Reshape(apart or op.Transpose(value, perm=_SWAP), [0, 0, -1])


def _is_merged(whole: ir.Value, apart: ir.Value) -> bool:
    if whole.shape is None or apart.shape is None or len(whole.shape) != 3:
        return False
    return whole.shape.is_static(2) and whole.shape[:2] == apart.shape[:2]


def _sizes(value: ir.Value) -> tuple[int, int]:
    """Return the heads and the width, or zeros if they are not known."""
    match list(value.shape or ()):
        case [_, int(heads), _, int(width)]:
            return heads, width
    return 0, 0


def _attention(result: ir.Value) -> _Attention | None:
    """Match `softmax(query @ keys.T * scale + mask) @ values`, with its heads merged again."""
    apart = source_of(result, "Reshape")
    mixed = source_of(apart, "Transpose", perm=_SWAP)
    try:
        weights, values = inputs_of(source_of(mixed, "Reshape") or mixed, "MatMul")
        scores, mask = inputs_of(source_of(weights, "Softmax", axis=-1), "Add")
        products, factor = inputs_of(scores, "Mul")
        stacked, flipped = inputs_of(products, "MatMul")
        (keys,) = inputs_of(flipped, "Transpose", perm=(0, 1, 3, 2))
    except ValueError:
        return None
    query = source_of(stacked, "Reshape") or stacked
    scale = constant_of(factor)
    assert apart is not None
    assert mixed is not None
    fits = (
        scale is not None
        and scale.size == 1
        and query.dtype == ir.DataType.FLOAT
        and all(_sizes(query))
        and query.shape == mixed.shape
        and _is_merged(result, apart)
        and _sizes(stacked) == _sizes(keys) == _sizes(values) != (0, 0)
        and all(len(joined(cache, -2)) == 2 for cache in (keys, values))
        and all(len(cache.uses()) == 1 for cache in (keys, values))  # no later layer shares them
        and _is_whole(mask, scores)
    )
    return _Attention(query, keys, values, mask, scale.numpy().item()) if scale and fits else None


def _is_whole(mask: ir.Value, scores: ir.Value) -> bool:
    """Say whether a mask has a value for each query and key: the operator broadcasts no others."""
    if mask.shape is None or scores.shape is None or len(mask.shape) != 4:
        return False
    return mask.shape[2:] == scores.shape[2:]
