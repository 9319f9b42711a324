"""The second moments (the Hessian) of what a weight multiplies, which GPTQ works from."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from netwright.exporter._schemes._gptq import Compensation, compensation
from netwright.exporter._schemes._weights import Product, Statistic, Weight
from netwright.exporter._spill import Spill

MOST_COLUMNS = 8192  # the moments take this many squared floats
_MOST_VECTORS = 1 << 16
_READING = {"Gather", "EmbedLayerNormalization", "Add", "Shape"}


class Moments(Statistic):
    """The sum of the outer products of `count` input vectors."""

    def __init__(self, weight: Weight) -> None:
        self.values = [product.activation for product in weight.products]
        self.count = 0
        self.nbytes = 4 * weight.columns**2
        self._weight = weight
        self._is_shared = bool(weight.lookups or weight.has_other_uses)
        self._sum: np.ndarray | float = 0.0
        self._factor: Callable[[], Compensation | None] | None = None
        if not weight.products:
            self.obstacle = "GPTQ takes only plain matrix products and ungrouped convolutions"
        elif weight.columns > MOST_COLUMNS:
            self.obstacle = f"GPTQ takes layers of up to {MOST_COLUMNS:,} inputs"

    @property
    def key(self) -> Hashable:
        return *(_geometry(p, self._weight) for p in self._weight.products), self._is_shared

    def add(self, arrays: Sequence[np.ndarray], batches: int, rng: np.random.Generator) -> None:
        most = max(256, _MOST_VECTORS // batches)
        for array, product in zip(arrays, self._weight.products, strict=True):
            found = vectors(array, product, self._weight, most, rng)
            with np.errstate(all="ignore"):
                self._sum += found.T @ found
            self.count += len(found)

    def finish(self, spill: Spill) -> None:
        self._spill = spill
        self.matrix = spill.keep(np.asarray(self._sum))
        self._sum = 0.0

    def compensation(self) -> Compensation | None:
        if self._factor is None:
            self._factor = lambda: None
            if found := compensation(self.matrix(), self.count, is_shared=self._is_shared):
                order = found.order
                shares = self._spill.keep(found.shares)
                costs = found.costs
                self._factor = lambda: Compensation(order, shares(), costs)
        return self._factor()


def moments_of(weight: Weight) -> list[Moments]:
    """Return the statistic for `Scheme.needs`, if the weight multiplies something."""
    return [Moments(weight)] if any(u.node.op_type not in _READING for u in weight.uses) else []


def compensation_of(weight: Weight) -> Compensation | None:
    moments = weight.statistic(Moments)
    return None if moments is None else moments.compensation()


def _geometry(product: Product, weight: Weight) -> tuple[object, ...]:
    is_conv = product.node.op_type == "Conv"
    window = (weight.tensor.shape.numpy()[1:], str(product.node.attributes)) if is_conv else ()
    return product.activation, product.axis, *window


def vectors(
    activation: np.ndarray, product: Product, weight: Weight, most: int, rng: np.random.Generator
) -> np.ndarray:
    """Return at most `most` of the vectors that the weight's rows are multiplied with."""
    if product.node.op_type == "Conv":
        found = patches(activation, product.node, weight.tensor.shape.numpy()[2:])
        places = found.shape[: activation.ndim - 1]
    else:
        axis = product.axis if activation.ndim > 1 else 0
        found = np.moveaxis(activation, axis, -1).reshape(-1, weight.columns)
        places = found.shape[:1]
    if (count := int(np.prod(places))) > most:
        found = found[np.unravel_index(np.sort(rng.choice(count, most, replace=False)), places)]
    return np.ascontiguousarray(found.reshape(-1, weight.columns), np.float32)


def patches(image: np.ndarray, node: ir.Node, kernel: Sequence[int]) -> np.ndarray:
    """Return a view [batch, *places, channels, *kernel] of what a convolution sees."""
    rank = len(kernel)
    attributes = node.attributes
    strides, gaps = (attributes.get_ints(name, [1] * rank) for name in ("strides", "dilations"))
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, gaps, strict=True)]
    pads = attributes.get_ints("pads", [0] * 2 * rank)
    if attributes.get_string("auto_pad", "").startswith("SAME"):
        pads = [span // 2 for span in spans] * 2
    padded = np.pad(image, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    windows = sliding_window_view(padded, spans, tuple(range(2, 2 + rank)))
    every = [slice(None, None, step) for step in (1, 1, *strides, *gaps)]
    return np.moveaxis(windows[tuple(every)], 1, 1 + rank)
