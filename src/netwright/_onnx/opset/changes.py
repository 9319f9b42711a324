"""What an operator means in one opset and not in another: a rule for each, up to `REVIEWED`.

The list follows ONNX's operator changelog. A rule adjusts its `Call`, returns the outputs of
other nodes, or raises `GraphError`. It gets only nodes that cross one of its versions.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from netwright._onnx.opset.call import Call
from netwright._onnx.walk import constant_of, is_used
from netwright.errors import GraphError

Outputs = Sequence[ir.Value] | None
Rule = Callable[[Call], Outputs]

REVIEWED = 29
RULES: dict[str, tuple[Sequence[int], Rule]] = {}
# The opsets that have a value of an attribute, where that is not all that have the attribute.
VALUES = {
    ("mode", "wrap"): range(19, 1000),
    ("coordinate_transformation_mode", "half_pixel_symmetric"): range(19, 1000),
    ("coordinate_transformation_mode", "tf_half_pixel_for_nn"): range(11, 13),
    ("reduction", "max"): range(18, 1000),
    ("reduction", "min"): range(18, 1000),
}


def _rule(kinds: str, *versions: int) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds.split(), (versions, rule)))
        return rule

    return register


def _require(condition: object, obstacle: str) -> None:
    if not condition:
        raise GraphError(obstacle)


# One operator, with other defaults or other words


@_rule("RoiAlign", 16)
def _roi_align(call: Call) -> None:
    name = "coordinate_transformation_mode"
    before = "output_half_pixel"
    if call.new > call.old:
        call.arguments[name] = before
    else:
        _require(call.get(name) == before, "that opset does not shift boxes by half a pixel")
        del call.arguments[name]


@_rule("DFT", 20)
def _dft(call: Call) -> None:
    call.arguments.setdefault("axis", 1 if call.new > call.old else -2)


@_rule("GridSample", 20)
def _grid_sample(call: Call) -> None:
    _require(call.new > call.old or call.rank() == 4, "that opset samples only images")
    mode = call.get("mode").removeprefix("bi")
    call.arguments["mode"] = mode if call.new > call.old or mode == "nearest" else f"bi{mode}"


@_rule("HammingWindow", 29)
def _hamming_window(call: Call) -> None:
    _require(call.new > call.old, "that opset has other coefficients")
    call.arguments |= {"alpha": 25 / 46, "beta": 21 / 46}


@_rule("Scatter ScatterElements ScatterND", 11, 29)
def _scatter(call: Call) -> None:
    _require(call.get("reduction") != "mean", "that opset has no reduction='mean'")
    if call.kind != "ScatterND":
        call.kind = "ScatterElements" if call.new >= 11 else "Scatter"


@_rule("TopK", 10)
def _top_k(call: Call) -> None:
    if call.new > call.old:
        call.arguments["k"] = [call.get("k")]


@_rule("Gemm", 11)
def _gemm(call: Call) -> None:
    if call.new < call.old:
        call.arguments.setdefault("C", [0])


@_rule("Reshape", 14)
def _reshape(call: Call) -> None:
    if (shape := call.get("shape")) is not None and shape.all():
        call.arguments.pop("allowzero", None)


@_rule("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean", 13, 18)
@_rule("ReduceMin ReduceProd ReduceSum ReduceSumSquare", 13, 18)
def _reduce(call: Call) -> None:
    if (axes := call.get("axes")) is not None and len(axes):
        call.arguments.pop("noop_with_empty_axes", None)


@_rule("QuantizeLinear DequantizeLinear", 13)
def _quantize(call: Call) -> None:
    if call.new < call.old:
        scale = call.op.shape_of(call.arguments.get("y_scale") or call.arguments["x_scale"])
        _require(scale in ([], [1]), "that opset has one scale for a whole tensor")
        call.arguments.pop("axis", None)


@_rule("Constant", 11, 12)
def _constant(call: Call) -> None:
    tensor = constant_of(call.node.outputs[0])
    assert tensor is not None
    call.arguments = {"value": tensor.numpy()}


# One operator, which has no counterpart in some of its uses


@_rule("Max Min Sum Mean", 8)
def _variadic(call: Call) -> None:
    shapes = {str(call.op.types.of(value)) for value in filter(None, call.node.inputs)}
    _require(call.new > call.old or len(shapes) == 1, "that opset does not broadcast its inputs")


@_rule("BatchNormalization", 14)
def _batch_normalization(call: Call) -> None:
    is_training = any(value.name for value in call.node.outputs[1:])
    _require(not is_training, "in training, it has other outputs there")


@_rule("Dropout", 10, 12)
def _dropout(call: Call) -> None:
    has_mask = any(map(is_used, call.node.outputs[1:]))
    _require(not has_mask, "its mask has another type or other contents there")


@_rule("AveragePool MaxPool", 22)
def _pool(call: Call) -> None:
    kernel = np.array(call.get("kernel_shape"))
    strides = np.array(call.get("strides") or 1)
    padding = np.array(call.get("pads") or [0] * 2 * len(kernel))[len(kernel) :]
    _require(
        not call.get("ceil_mode") or (strides + padding <= kernel).all(),
        "its last window may start in the padding, and only opset 22 and later leave that out",
    )


@_rule("Cast CastLike", 15, 24)
def _cast(call: Call) -> Outputs:
    dtype = call.op.dtype_of(call.node.outputs[0])
    _require(not (call.crosses(24) and "FNUZ" in str(dtype)), "infinity saturates otherwise there")
    if call.kind == "CastLike" and call.new < 15:
        _require(dtype, "that needs the type of its input, which is not known")
        return [call.op.Cast(call.data, to=dtype)]
    return None


@_rule("Mod", 28)
def _mod(call: Call) -> None:
    dtype = call.op.dtype_of(call.data)
    _require(call.get("fmod") or (dtype and dtype.is_integer()), "it needs fmod=1 for floats")


@_rule("Attention", 24, 25)
def _attention(call: Call) -> None:
    is_shown = any(map(is_used, call.node.outputs[3:]))
    is_between = call.get("qk_matmul_output_mode") in (1, 2)
    _require(not (is_shown and is_between), "qk_matmul_output_mode names another stage there")


# Other nodes


@_rule("Softmax LogSoftmax Hardmax", 13)
def _softmax(call: Call) -> Outputs:
    """Before opset 13 it acts on all axes from `axis` on, and since then on that one alone."""
    op = call.op
    axis = call.get("axis")
    shape = op.shape_of(call.data)
    call.arguments["axis"] = axis
    if axis == -1 or (shape is not None and all(size == 1 for size in shape[axis:][1:])):
        return None
    if call.new > call.old:
        flat = op.apply(call.kind, op.Flatten(call.data, axis=axis), axis=1)
        return [op.Reshape(flat, op.Shape(call.data))]
    order = list(range(call.rank()))
    order[axis], order[-1] = order[-1], order[axis]
    swapped = op.apply(call.kind, op.Transpose(call.data, perm=order), axis=len(order) - 1)
    return [op.Transpose(swapped, perm=order)]


@_rule("Upsample Resize", 10, 11, 13)
def _resize(call: Call) -> Outputs:
    """Before opset 11 it is asymmetric, and the nearest pixel is the one further inside."""
    call.kind = "Resize" if call.new >= 10 else "Upsample"
    is_nearest = call.get("mode") == "nearest"
    scales = call.get("scales")
    grows = call.node.op_type == "Upsample" or (
        scales is not None and np.min(scales, initial=1) >= 1
    )
    shrinks = scales is not None and np.max(scales, initial=1) <= 1
    rounding = "floor" if grows else "ceil"
    if call.new < 11:
        _require(grows or call.new == 10, "that opset only enlarges")
        if call.old >= 11:
            is_same = call.get("coordinate_transformation_mode") == "asymmetric"
            is_same &= call.get("mode") == "linear" or (
                is_nearest and (grows or shrinks) and call.get("nearest_mode") == rounding
            )
            _require(is_same, "that opset places or interpolates pixels in another way")
            for name in "coordinate_transformation_mode", "nearest_mode", "roi":
                call.arguments.pop(name, None)
        return None
    if call.new < 13:
        for name in "roi", "scales":
            call.arguments.setdefault(name, np.empty(0, np.float32))
    elif isinstance(scales, np.ndarray) and not scales.size:
        del call.arguments["scales"]
    if call.old < 11:
        call.arguments |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        if is_nearest and not grows and not shrinks:  # first shrink, then enlarge
            given = call.arguments["scales"]
            call.arguments["scales"] = call.op.Min(given, [1])
            call.arguments["X"] = call.build()[0]
            call.arguments |= {"scales": call.op.Max(given, [1]), "nearest_mode": "floor"}
    return None


@_rule("Split", 18)
def _split(call: Call) -> None:
    """Since opset 18 the last of equal parts may be shorter."""
    op = call.op
    count = len(call.node.outputs)
    if "split" in call.arguments:
        return
    if call.new > call.old:
        call.arguments["num_outputs"] = count
        return
    del call.arguments["num_outputs"]
    shape = op.shape_of(call.data)
    if shape is not None and isinstance(size := shape[call.get("axis")], int):
        part = -(-size // count)
        call.arguments["split"] = [*[part] * (count - 1), size - part * (count - 1)]
    else:
        whole = op.Gather(op.Shape(call.data), [call.get("axis")])
        first = op.Div(op.Add(whole, count - 1), count)
        last = op.Sub(whole, op.Mul(first, count - 1))
        call.arguments["split"] = op.Concat(*[first] * (count - 1), last, axis=0)


@_rule("GroupNormalization", 21)
def _group_normalization(call: Call) -> None:
    """Before opset 21 it has a scale and a bias for each group, and since then for each channel."""
    op = call.op
    _require(call.new > call.old, "that opset scales groups, not channels")
    width = op.Div(op.Shape(call.data, start=1, end=2), call.get("num_groups"))
    for name in "scale", "bias":
        spread = op.Expand(
            op.Unsqueeze(call.arguments[name], axes=[1]), op.Concat([1], width, axis=0)
        )
        call.arguments[name] = op.Reshape(spread, [-1])


@_rule("Shape", 15)
def _shape(call: Call) -> Outputs:
    if not call.node.attributes:
        return None
    end = call.arguments.get("end", 2**62)
    return [call.op.Slice(call.op.Shape(call.data), starts=[call.get("start")], ends=[end])]


@_rule("Pad", 18)
def _pad(call: Call) -> None:
    axes = call.get("axes")
    pads = call.get("pads")
    if axes is not None and pads is not None:
        full = np.zeros((2, call.rank()), np.int64)
        full[:, axes] = pads.reshape(2, -1)
        call.arguments["pads"] = full.ravel().tolist()
        del call.arguments["axes"]
