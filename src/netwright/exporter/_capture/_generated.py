"""Made-up inputs, for an estimate of the error where there are no samples."""

import numpy as np
import onnx_ir as ir

from netwright._onnx import feeds
from netwright._onnx.walk import constant_of, name_of
from netwright.errors import ExportError
from netwright.exporter._capture._source import Source

# Their outputs are made of the values of their first input; Concat's and Where's, of any.
_PASSING = {"Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice"}
_PASSING |= {"Split", "Expand", "Tile", "Gather", "Clip", "Abs", "Mod", "Min", "Max", "Pad"}


def generated_batches(source: Source) -> list[dict[str, np.ndarray]]:
    """Make up inputs. Integers that look up a table's rows are spread over those rows."""
    rng, model = np.random.default_rng(0), source.model
    batches = [b for _ in range(4) if (b := feeds.generated(model, rng, source.shapes)) is not None]
    if not batches:
        raise ExportError("an input is no tensor, is too large, or has no known rank")
    for value in feeds.real_inputs(model):
        if rows := _rows_looked_up(value):
            for batch in batches:
                like = batch[name_of(value)]
                most = min(*rows, np.iinfo(like.dtype).max if like.dtype.kind in "iu" else rows[0])
                batch[name_of(value)] = rng.integers(most, size=like.shape).astype(like.dtype)
    return batches


def _rows_looked_up(ids: ir.Value) -> list[int]:
    """Return the length of each table that is looked up with these values."""
    rows, pending = [], [ids]
    for value in pending:
        for node, position in value.uses():
            table = None
            if node.op_type == "Gather" and position == 1:
                table = None if node.attributes.get_int("axis", 0) else constant_of(node.inputs[0])
            elif node.op_type == "EmbedLayerNormalization" and position == 0:
                table = constant_of(node.inputs[2])
            elif (node.op_type in _PASSING and not position) or node.op_type in ("Concat", "Where"):
                pending += [output for output in node.outputs if output not in pending]
            if table is not None and table.size:
                rows.append(table.shape.numpy()[0])
    return rows
