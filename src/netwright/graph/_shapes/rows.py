"""Whether a node keeps the rows of a batch apart, by what its operator means.

It does if the batch is one factor of one axis in each operand and in each result, and the
operator does not act along that axis. An operator that sums over the batch, or pairs its rows,
already fails the first test. No contents are looked at, but those that depend on no input's.
"""

from collections.abc import Container, Sequence

import numpy as np
import onnx_ir as ir

from netwright._onnx.walk import RANDOM_OPERATORS
from netwright.graph._shapes.sizes import (
    BROADCASTING,
    INDEXING,
    REGROUPING,
    Axis,
    Inputs,
    Origin,
    Pair,
)


def _names(text: str) -> set[str]:
    return set(text.split())


ELEMENTWISE = BROADCASTING | _names(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Cast CastLike Ceil Celu Clip Cos Cosh Dropout Elu Erf Exp Expm1 Floor Gelu
    HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Log1p Mish Neg Not PRelu Reciprocal
    Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh
    ThresholdedRelu QuantizeLinear DequantizeLinear RegexFullMatch StringConcat LabelEncoder
    CategoryMapper Binarizer BiasGelu FastGelu QuickGelu QLinearAdd QLinearMul QLinearSigmoid"""
)
# Their other inputs say which sizes or axes to use.
_SIZED = _names("Reshape Expand Tile Slice Resize Upsample Split ConstantOfShape AffineGrid")
# Whatever these do along an axis changes its size.
_TOLD_BY_SHAPE = (ELEMENTWISE | REGROUPING | _SIZED | RANDOM_OPERATORS) | _names(
    """Transpose Squeeze Unsqueeze Concat OneHot MatMul MatMulInteger QLinearMatMul Gemm QGemm
    FusedMatMul FusedGemm MatMulNBits ArgMax ArgMin Det SequenceAt SequenceConstruct SequenceInsert
    SequenceErase SplitToSequence ConcatFromSequence Optional OptionalGetElement"""
)
# They treat each entry of the first axis alone.
_BATCH_FIRST = _names(
    """Conv ConvInteger ConvTranspose QLinearConv FusedConv DeformConv MaxPool AveragePool LpPool
    MaxUnpool GlobalAveragePool GlobalMaxPool GlobalLpPool QLinearGlobalAveragePool
    QLinearAveragePool BatchNormalization InstanceNormalization GroupNormalization LRN DepthToSpace
    SpaceToDepth GridSample Col2Im STFT Attention MultiHeadAttention RotaryEmbedding
    EmbedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization
    NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss TfIdfVectorizer Scaler Normalizer Imputer
    OneHotEncoder ArrayFeatureExtractor FeatureVectorizer LinearClassifier LinearRegressor
    SVMClassifier SVMRegressor TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor"""
)
_CARRYING_INDICES = REGROUPING | _names("Add Concat Expand Cast Squeeze Unsqueeze Identity")
_RECURRENT_BATCH = {0: 1, 4: 0, 5: 1, 6: 1}  # its axis, in a recurrent layer's inputs


def is_known(node: ir.Node, inputs: Inputs, opset: int) -> bool:
    return _acted_axes(node, 0, inputs, opset) is not None


def keeps_rows(
    node: ir.Node, inputs: Inputs, results: Sequence[Pair], opset: int, stated: Container[ir.Value]
) -> bool:
    """Check a node whose results depend on the rows, and mark those that count rows."""
    kind = node.op_type
    if kind == "ZipMap":
        return [axis.position for axis in inputs[0].axes] == [0]
    if not all(map(_has_rows, results)):
        return False
    batch = results[0].axes[0]
    if kind in INDEXING and _picks_rows(node, inputs):
        return _picks_own_rows(node, inputs)
    for position, pair in inputs.items():
        if not pair.axes:
            is_size = (kind in _SIZED and position) or node.inputs[position] in stated
            is_partner = "Elements" in kind or (kind == "ScatterND" and position == 2)
            if is_partner or pair.origin is Origin.FREED or not (is_size or pair.is_same):
                return False
            continue
        acted = _acted_axes(node, position, inputs, opset)
        axis, *more = pair.axes
        if acted is None or more or axis.position in {n % len(pair.shape) for n in acted}:
            return False
        if "Elements" in kind and axis.position != batch.position:
            return False
        if kind not in REGROUPING:
            is_placed = pair.origin is not Origin.FREED or axis.spans == batch.spans
            if not is_placed or any(r.axes[0].growth != axis.growth for r in results):
                return False
        results[0].counts_rows |= pair.counts_rows or _differs_by_row(pair, batch)
    if not results[0].counts_rows:
        return True
    return kind in _CARRYING_INDICES and np.asarray(results[0].old).dtype.kind in "iu"


def _has_rows(pair: Pair) -> bool:
    return len(pair.axes) == 1 == len(pair.axes[0].spans)


def _differs_by_row(pair: Pair, batch: Axis) -> bool:
    """Say whether a tensor that was made from sizes alone gives each row something else."""
    if pair.origin >= Origin.FED:
        return False
    rows = by_row(np.asarray(pair.new), pair.axes[0]._replace(spans=batch.spans))
    return not (rows == rows[:1]).all()


def keeps_rows_around(node: ir.Node, inputs: Inputs, results: Sequence[Pair]) -> bool:
    """Check an If, Loop or Scan whose bodies keep rows apart."""
    pairs = list(inputs.values())
    count = node.attributes.get_int("num_scan_inputs", 0)
    scanned = zip(
        pairs[-count:], node.attributes.get_ints("scan_input_axes", [0] * count), strict=False
    )
    return (
        not any(pair.growing(axis) for pair, axis in scanned)
        and all(not pair.counts_rows and (pair.axes or pair.is_same) for pair in pairs)
        and all(_has_rows(pair) for pair in results if pair.origin is Origin.FREED)
    )


def is_result(pair: Pair) -> bool:
    """Say whether an output has its rows where a caller would look for them."""
    if pair.origin is not Origin.FREED or not pair.axes:
        return True
    axis = pair.axes[0]
    span = axis.spans[0]
    is_plain = span.old > 1 or axis.old == 1 or (axis.position, span.outer) == (0, 1)
    return is_plain and not pair.counts_rows


def by_row(array: np.ndarray, axis: Axis) -> np.ndarray:
    """Return an array with the batch as a first axis of its own, and its last axis as it is."""
    outer, rows, _ = axis.spans[0]
    before = array.shape[: axis.position]
    after = array.shape[axis.position + 1 :]
    count = array.shape[axis.position] * rows // axis.old
    parted = array.reshape(*before, outer, count, axis.old // rows // outer, *after)
    return np.moveaxis(parted, axis.position + 1, 0)


def _acted_axes(node: ir.Node, position: int, inputs: Inputs, opset: int) -> Sequence[int] | None:
    """Return the axes of an operand along which an operator combines or moves elements."""
    kind = node.op_type
    number = node.attributes.get_int
    every = range(len(inputs[position].shape))
    match kind:
        case "Slice":
            steps = zip(inputs.sliced_axes(), inputs[4].numbers, strict=False)
            return [axis for axis, step in steps if step not in (None, 1)]
        case "Pad":
            pads = np.reshape(node.attributes.get_ints("pads") or inputs[1].numbers, (2, -1))
            return [n for n, ends in zip(inputs.sliced_axes(), pads.T, strict=False) if ends.any()]
        case "Softmax" | "LogSoftmax" | "Hardmax" if opset < 13:
            return every[number("axis", 1) :]
        case "Softmax" | "LogSoftmax" | "Hardmax" | "TopK" | "LpNormalization":
            return [number("axis", -1)]
        case "LayerNormalization" | "RMSNormalization" | "SimplifiedLayerNormalization":
            return every[number("axis", -1) :]
        case "MeanVarianceNormalization":
            return node.attributes.get_ints("axes", [0, 2, 3]) or every
        case "CumSum" | "CumProd" | "LogCumSumExp":
            return inputs[1].numbers
        case "DFT":
            axis = number("axis", 1 if opset < 20 else -2)
            return [axis if inputs[2].old is None else inputs[2].numbers[0], -1]
        case "Trilu":
            return [-2, -1]
        case "ReverseSequence":
            return [] if position else [number("time_axis", 0)]
        case "LSTM" | "GRU" | "RNN":
            batch = _RECURRENT_BATCH.get(position)
            return [axis for axis in every if axis != (batch and 1 - number("layout", 0))]
        case "Einsum":
            terms, _, output = node.attributes.get_string("equation", "").partition("->")
            term = terms.replace(" ", "").split(",")[position]
            term = term.replace("...", "." * (len(every) - len(term) + 3))
            return [axis for axis, letter in enumerate(term) if letter not in output]
        case "GatherND" | "ScatterND":
            return [-1] if position == 1 else []
        case "BatchNormalization" if number("training_mode") or len(node.outputs) > 1:
            return every
    if kind in _TOLD_BY_SHAPE | INDEXING or kind.startswith("Reduce"):
        return []
    return every[1:] if kind in _BATCH_FIRST else None


def _picks_rows(node: ir.Node, inputs: Inputs) -> bool:
    """Say whether indices choose along the axis in which the data has its batch."""
    if "ND" not in node.op_type:
        return inputs[0].growing(node.attributes.get_int("axis", 0)) is not None
    first = node.attributes.get_int("batch_dims", 0)
    return any(first <= axis.position < first + inputs[1].shape[-1] for axis in inputs[0].axes)


def _picks_own_rows(node: ir.Node, inputs: Inputs) -> bool:
    """Say whether each row's indices are the first row's, moved on to its own part of the data.

    All rows of the made-up batch are equal, so they differ only by what counts the rows.
    """
    data = inputs[0]
    indices = inputs[1]
    if not _has_rows(data) or not _has_rows(indices) or "Elements" in node.op_type:
        return False
    if data.counts_rows or not (indices.origin < Origin.FED or indices.counts_rows):
        return False
    if 2 in inputs and (inputs[2].counts_rows or inputs[2].axes[:1] != indices.axes):
        return False
    axis = data.axes[0]
    span = axis.spans[0]
    block = axis.old // span.old
    rows = by_row(np.asarray(indices.new), indices.axes[0])
    is_batch = np.array(True)
    if "ND" in node.op_type:
        place = axis.position - node.attributes.get_int("batch_dims", 0)
        is_batch = np.arange(indices.shape[-1]) == place
    numbers = np.arange(len(rows)).reshape(-1, *[1] * (rows.ndim - 1))
    starts_right = not (rows[0] // block * is_batch).any()
    return span.outer == 1 and starts_right and (rows == rows[0] + numbers * block * is_batch).all()
