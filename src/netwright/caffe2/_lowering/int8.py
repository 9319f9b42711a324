"""Int8 operators, as float ones between DequantizeLinear and QuantizeLinear.

ONNX Runtime fuses each such group into an integer kernel. Images and weights are NHWC.

An operator's `engine` changes its meaning. The default one (QNNPACK) takes each scale as it is
stated. DNNLOWP (FBGEMM) stretches the range of a result that a Relu follows, ignores the scale
stated for a Relu or a max pool, and leaves padding out of an average.
"""

from collections.abc import Callable

import numpy as np
from onnx_ir import Value

from netwright.caffe2._lowering import layers, shapes, windows
from netwright.caffe2._lowering.emitter import Emitter, UnsupportedError
from netwright.caffe2._lowering.registry import FLAG, Call, Kind, Quantised, lowers

# These say how scales were to be chosen, or tune a kernel. Once a net states its scales, they have
# no effect, some only at their default.
_WITHOUT_EFFECT: dict[str, Kind] = {
    **dict.fromkeys(["activation_quantization_kind", "weight_quantization_kind"], str),
    **dict.fromkeys(["activation_p99_threshold", "weight_p99_threshold"], float),
    **dict.fromkeys(["preserve_activation_sparsity", "preserve_weight_sparsity"], FLAG),
    **dict.fromkeys(["nbits_in_non_outlier", "copy_to_32bit_frequency"], int),
    **dict.fromkeys(["activation_precision", "weight_precision"], (8,)),
    **dict.fromkeys(["dequantize_output", "force_scale_power_of_two", "quantize_groupwise"], (0,)),
    "measure_quantization_error": FLAG,
    "requantization_multiplier_precision": (32,),
    "eltwise_quantization_precision": (16,),
}
_RESULT: dict[str, Kind] = _WITHOUT_EFFECT | {"Y_scale": float, "followed_by": ("Relu",)}
_RESULT["Y_zero_point"] = tuple(range(256))
_IMAGE = _RESULT | {"order": ("NHWC",)}
# DNNLOWP lacks these, so the default engine runs them whatever they ask for.
_DEFAULT_ONLY = {
    "Int8Softmax",
    "Int8Flatten",
    "Int8AddRelu",
    "Int8MaxPoolRelu",
    "Int8AveragePoolRelu",
}


def _is_dnnlowp(call: Call) -> bool:
    if call.engine.endswith("_16"):
        raise UnsupportedError(f"engine {call.engine}, whose codes have 16 bits")
    return call.engine.startswith("DNNLOWP") and call.type not in _DEFAULT_ONLY


def _real(
    g: Emitter, x: Quantised, arrange: Callable[[Value], Value] = lambda codes: codes
) -> Value:
    return g.DequantizeLinear(arrange(x.codes), np.float32(x.scale), np.uint8(x.zero_point))


def _bias(g: Emitter, bias: Quantised, x: Quantised, weight: Quantised) -> Value:
    """Caffe2 adds the integers to the sums of products, whatever scale the bias states."""
    return g.DequantizeLinear(bias.codes, np.float32(x.scale) * np.float32(weight.scale))


def _range(call: Call, like: Quantised | None) -> tuple[float, int]:
    """Return the scale and zero point of a result. `like` is the input, if the result keeps its."""
    if like is not None:
        stated = call.get("Y_scale", like.scale), call.get("Y_zero_point", like.zero_point)
        if stated != like[1:] and not _is_dnnlowp(call):
            raise UnsupportedError("a Y_scale or Y_zero_point other than its input's")
        return like[1:]
    scale = call.get("Y_scale", 1.0)
    zero_point = call.get("Y_zero_point", 0)
    if not _is_dnnlowp(call):
        return scale, zero_point
    if call["Y_scale"] is None:
        raise UnsupportedError("no Y_scale, so that DNNLOWP chooses one for each batch")
    if call.type.endswith("Relu") or call["followed_by"]:
        # All 256 codes go to the part of the stated range that is not negative.
        top = np.float32(scale) * np.float32(255 - zero_point)
        return float(np.float32(float(top) / 255)), 0
    return scale, zero_point


def _result(g: Emitter, call: Call, y: Value, like: Quantised | None = None) -> Quantised:
    scale, zero_point = _range(call, like)
    if not 0 < scale < np.inf:
        raise UnsupportedError(f"Y_scale={scale}")
    codes = g.QuantizeLinear(y, np.float32(scale), np.uint8(zero_point))
    if call.type.endswith("Relu") and zero_point:
        codes = g.Clip(codes, np.uint8(zero_point))
    return Quantised(codes, scale, zero_point)


def _image(g: Emitter, y: Quantised) -> Quantised:
    return y._replace(codes=g.channels_last(y.codes))


@lowers("Int8Quantize", **_RESULT)
def _quantize(g: Emitter, call: Call, x: Value) -> Quantised:
    return _result(g, call, x)


@lowers("Int8Dequantize", **_RESULT)
def _dequantize(g: Emitter, call: Call, x: Quantised) -> Value:
    return _real(g, x)


@lowers("Int8Conv Int8ConvRelu", 3, "order", **windows.CONV | _IMAGE)
def _conv(g: Emitter, call: Call, x: Quantised, weight: Quantised, bias: Quantised) -> Quantised:
    operands = [_real(g, operand, g.channels_first) for operand in (x, weight)]
    y = windows.convolve(g, call, *operands, _bias(g, bias, x, weight))
    return _image(g, _result(g, call, y))


@lowers("Int8FC", 3, **_RESULT, axis=(1,), axis_w=(1,))
def _fully_connected(
    g: Emitter, call: Call, x: Quantised, weight: Quantised, bias: Quantised
) -> Quantised:
    operands = [_real(g, operand, lambda codes: g.matrix(codes, 1)) for operand in (x, weight)]
    return _result(g, call, g.Gemm(*operands, _bias(g, bias, x, weight), transB=1))


@lowers(
    "Int8MaxPool Int8MaxPoolRelu Int8AveragePool Int8AveragePoolRelu",
    1,
    "order",
    **windows.POOL | _IMAGE,
)
def _pool(g: Emitter, call: Call, x: Quantised) -> Quantised:
    y = windows.pool(g, call, _real(g, x, g.channels_first), counts_pads=int(not _is_dnnlowp(call)))
    return _image(g, _result(g, call, y, x if "Max" in call.type else None))


@lowers("Int8Relu", **_RESULT)
def _relu(g: Emitter, call: Call, x: Quantised) -> Quantised:
    return _result(g, call, _real(g, x), x)


@lowers("Int8Sum Int8SumRelu Int8Add Int8AddRelu", 2, **_RESULT)
def _sum(g: Emitter, call: Call, a: Quantised, b: Quantised) -> Quantised:
    return _result(g, call, g.Add(_real(g, a), _real(g, b)))


@lowers("Int8Softmax", **_RESULT, axis=(1,))
def _softmax(g: Emitter, call: Call, x: Quantised) -> Quantised:
    return _result(g, call, layers.softmax(g, call, _real(g, x)))


@lowers("Int8Sigmoid", **_RESULT)
def _sigmoid(g: Emitter, call: Call, x: Quantised) -> Quantised:
    if _is_dnnlowp(call):
        raise UnsupportedError("engine DNNLOWP, which approximates it for one fixed input scale")
    return _result(g, call, g.Sigmoid(_real(g, x)))


@lowers("Int8Flatten", **_RESULT, axis=int)
def _flatten(g: Emitter, call: Call, x: Quantised) -> Quantised:
    return _result(g, call, shapes.flatten(g, call, _real(g, x)), x)
