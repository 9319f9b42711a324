"""Made-up inputs, for an estimate of the error where there are no samples."""

import numpy as np

from netwright._onnx import feeds
from netwright._onnx.walk import name_of
from netwright.errors import ExportError
from netwright.exporter._capture._source import Source


def generated_batches(source: Source) -> list[dict[str, np.ndarray]]:
    """Make up inputs. Ids are spread over the rows of their table, and masks hide nothing."""
    rng = np.random.default_rng(0)
    model = source.model
    drawn = (feeds.Recipe().batch(model, rng, source.shapes) for _ in range(4))
    batches = [batch for batch in drawn if batch is not None]
    if not batches:
        raise ExportError("an input is no tensor, is too large, or has no known rank")
    for value in feeds.real_inputs(model):
        for batch in batches if (rows := feeds.table_rows(value)) else ():
            like = batch[name_of(value)]
            batch[name_of(value)] = rng.integers(rows, size=like.shape).astype(like.dtype)
    return batches
