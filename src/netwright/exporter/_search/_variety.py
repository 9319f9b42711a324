"""Inputs unlike the samples, for a model that reads tokens.

Samples of one kind of text touch few rows of a vocabulary, and what is tuned on them alone fails
on other text and on longer text. So two kinds of copies are made, most of them several times as
long: with tokens from the whole vocabulary, and with a sample's own tokens repeated out of order,
which attention finds about as hard as a foreign language.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from netwright._onnx.walk import name_of
from netwright.exporter._schemes._weights import Weight
from netwright.exporter._search._metrics import Batch

_FEWEST_ROWS = 4096  # of a vocabulary
_LONG = 160  # tokens
_MOST_TOKENS = 8192


def with_other_tokens(
    weights: Sequence[Weight], batches: Sequence[Batch], count: int
) -> list[list[Batch]]:
    """Return up to `count` copies by kind. If the samples cover most of a vocabulary, none."""
    vocabularies = dict(_vocabularies(weights, batches))
    rng = np.random.default_rng(count)
    kinds: list[list[Batch]] = [[], []]
    tokens = 0
    for number, batch in enumerate(batches[:count] if vocabularies else ()):
        shape = batch[next(iter(vocabularies))].shape
        is_own = number % 3 == 1
        copy = _longer(batch, shape) if number % 3 else dict(batch)
        for name, (size, markers) in vocabularies.items():
            ids = copy[name]
            copy[name] = drawn = rng.integers(size, size=ids.shape).astype(ids.dtype)
            if is_own:
                own = rng.permuted(ids, axis=1)
                np.copyto(drawn, own, where=~np.isin(own, markers))
            for end in 0, -1:
                drawn[:, end] = np.where(np.isin(ids[:, end], markers), ids[:, end], drawn[:, end])
            tokens += ids.size
        kinds[is_own].append(copy)
        if tokens > _MOST_TOKENS and number > 1:
            break
    return [copies for copies in kinds if copies]


def _longer(batch: Batch, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Repeat each input that has a value for each token."""
    times = max(1, _LONG // shape[1])
    return {n: np.tile(a, times) if np.shape(a) == shape else a for n, a in batch.items()}


def _vocabularies(
    weights: Sequence[Weight], batches: Sequence[Batch]
) -> Iterator[tuple[str, tuple[int, np.ndarray]]]:
    """Yield each input of tokens with its vocabulary's size and its markers, such as [CLS]."""
    sizes: dict[str, int] = {}
    for weight in weights:
        for node in weight.lookups:
            for name in batches[0].keys() & _inputs_behind(node.inputs[1]):
                sizes[name] = min(weight.rows, sizes.get(name, weight.rows))
    for name, size in sorted(sizes.items()):
        arrays = [batch[name] for batch in batches]
        if size < _FEWEST_ROWS or not all(array.ndim == 2 and array.size for array in arrays):
            continue
        rows = [np.unique(row) for array in arrays for row in array]
        ids, counts = np.unique(np.concatenate(rows), return_counts=True)
        if 2 * len(ids) < size:
            yield name, (size, ids[counts > 0.9 * len(rows)])


def _inputs_behind(ids: ir.Value | None) -> list[str]:
    """Name the inputs whose values reach a lookup as its ids."""
    if ids is None or (node := ids.producer()) is None:
        return [] if ids is None else [name_of(ids)]
    if node.op_type not in ("Reshape", "Cast", "Identity", "Where"):
        return []
    sources = node.inputs[1:] if node.op_type == "Where" else node.inputs[:1]
    return [name for source in sources for name in _inputs_behind(source)]
