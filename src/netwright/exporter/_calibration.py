"""Watch the samples pass through a model: what each weight multiplies, and which rows are read."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from netwright._onnx.runtime import Session
from netwright._onnx.walk import copy_model, name_of, prune
from netwright.exporter._rounding import Feedback
from netwright.exporter._weights import Product, Weight

_MOST_COLUMNS = 8192  # the moments take this many squared floats
_MOST_VECTORS = 1 << 16


def _exposing(model: ir.Model, values: Sequence[ir.Value]) -> Session:
    copy = copy_model(model)
    twins = ir.convenience.create_value_mapping(copy.graph, include_subgraphs=False)
    copy.graph.outputs[:] = [twins[name] for name in dict.fromkeys(map(name_of, values))]
    prune(copy)
    return Session(copy)


def measure_coverage(
    model: ir.Model, weights: Sequence[Weight], batches: Sequence[Mapping[str, Any]]
) -> None:
    """Note what share of each table's rows the samples look up."""
    ids = {
        weight: [n.inputs[1] for n in weight.lookups if n.inputs[1] and n.graph is model.graph]
        for weight in weights
    }
    if not (tables := {w: np.zeros(w.rows, bool) for w in weights if ids[w]}):
        return
    session = _exposing(model, [value for values in ids.values() for value in values])
    for batch in batches:
        seen = session.run(batch)
        for weight, touched in tables.items():
            for value in ids[weight]:
                touched[seen[name_of(value)]] = True
    for weight, touched in tables.items():
        weight.coverage = float(touched.mean())


def measure_moments(
    model: ir.Model,
    weights: Sequence[Weight],
    batches: Sequence[Mapping[str, Any]],
    progress: Callable[[str, int, int], None],
) -> None:
    """Give each weight that multiplies activations of the main graph its `feedback`."""
    groups: dict[tuple[object, ...], list[Weight]] = {}  # those that see the same vectors
    for weight in weights:
        visible = all(product.node.graph is model.graph for product in weight.products)
        if weight.products and visible and weight.columns <= _MOST_COLUMNS:
            key = [_geometry(product, weight) for product in weight.products]
            groups.setdefault((*key, bool(weight.lookups or weight.has_other_uses)), []).append(
                weight
            )
    firsts = [group[0] for group in groups.values()]
    if not firsts or not batches:
        return
    session = _exposing(model, [p.activation for weight in firsts for p in weight.products])
    sums = {w: np.zeros((w.columns, w.columns), np.float32) for w in firsts}
    counts = dict.fromkeys(firsts, 0)
    rng, most = np.random.default_rng(0), max(256, _MOST_VECTORS // len(batches))
    for number, batch in enumerate(batches):
        progress("watching the samples", number, len(batches))
        seen = session.run(batch)
        for weight in firsts:
            for product in weight.products:
                vectors = _vectors(seen[name_of(product.activation)], product, weight, most, rng)
                with np.errstate(all="ignore"):
                    sums[weight] += vectors.T @ vectors
                counts[weight] += len(vectors)
    for first, group in zip(firsts, groups.values(), strict=True):
        feedback = _feedback(sums.pop(first), counts[first], first)
        for weight in group:
            weight.feedback = feedback


def _geometry(product: Product, weight: Weight) -> tuple[object, ...]:
    is_conv = product.node.op_type == "Conv"
    window = (weight.tensor.shape.numpy()[1:], str(product.node.attributes)) if is_conv else ()
    return product.activation, product.axis, *window


def _vectors(
    activation: np.ndarray, product: Product, weight: Weight, most: int, rng: np.random.Generator
) -> np.ndarray:
    """Return at most `most` of the vectors that the weight's rows are multiplied with."""
    if product.node.op_type == "Conv":
        vectors = _patches(activation, product.node, weight.tensor.shape.numpy()[2:])
        places = vectors.shape[: activation.ndim - 1]
    else:
        axis = product.axis if activation.ndim > 1 else 0
        vectors = np.moveaxis(activation, axis, -1).reshape(-1, weight.columns)
        places = vectors.shape[:1]
    if (count := int(np.prod(places))) > most:
        vectors = vectors[np.unravel_index(np.sort(rng.choice(count, most, replace=False)), places)]
    return np.ascontiguousarray(vectors.reshape(-1, weight.columns), np.float32)


def _patches(image: np.ndarray, node: ir.Node, kernel: Sequence[int]) -> np.ndarray:
    """Return a view [batch, *places, channels, *kernel] of what a convolution sees."""
    rank, attributes = len(kernel), node.attributes
    strides, gaps = (attributes.get_ints(name, [1] * rank) for name in ("strides", "dilations"))
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, gaps, strict=True)]
    pads = attributes.get_ints("pads", [0] * 2 * rank)
    if attributes.get_string("auto_pad", "").startswith("SAME"):
        pads = [span // 2 for span in spans] * 2
    padded = np.pad(image, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    windows = sliding_window_view(padded, spans, tuple(range(2, 2 + rank)))
    every = [slice(None, None, step) for step in (1, 1, *strides, *gaps)]
    return np.moveaxis(windows[tuple(every)], 1, 1 + rank)


def _feedback(moments: np.ndarray, count: int, weight: Weight) -> Feedback | None:
    diagonal = np.diag(moments).astype(np.float64)
    if not np.isfinite(moments).all() or not diagonal.any():
        return None
    # Few vectors show correlations that are not there, so trust those less. The median, not the
    # mean, is the typical input: a few of a transformer's are hundreds of times larger.
    typical = np.median(diagonal[diagonal > 0])
    doubt = 0.002 + 0.3 * len(moments) / (len(moments) + count)
    extra = doubt * typical + 1e-4 * diagonal
    if weight.lookups or weight.has_other_uses:  # there, every column's own error counts
        extra += typical
    moments[np.diag_indices_from(moments)] += extra
    try:
        return Feedback(moments)
    except np.linalg.LinAlgError:
        return None
