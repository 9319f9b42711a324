"""Products and normalisations."""

from onnx_ir import Value

from netwright._onnx.walk import dims_of
from netwright.caffe2._lowering.emitter import (
    Emitter,
    UnsupportedError,
    dims,
    positive,
    rank,
    shaped,
)
from netwright.caffe2._lowering.registry import FLAG, ORDER, Call, Lowered, in_nchw, lowers


@lowers("FC FCTransposed", 3, axis=int, axis_w=int)
def _fully_connected(g: Emitter, call: Call, x: Value, weight: Value, bias: Value) -> Value:
    axis = positive(call.get("axis", 1), rank(x))
    weight = g.matrix(weight, call.get("axis_w", 1))
    bias = bias if rank(bias) == 1 else g.Reshape(bias, [-1])
    y = g.Gemm(g.matrix(x, axis), weight, bias, transB=int(call.type != "FCTransposed"))
    if axis == 1:
        return y
    shape = g.Concat(g.sizes(x, 0, axis), g.sizes(y, 1), axis=0)
    return shaped(g.Reshape(y, shape), [*dims_of(x)[:axis], dims(y)[1]])


@lowers("MatMul", 2, axis_a=int, axis_b=int, trans_a=FLAG, trans_b=FLAG)
def _matmul(g: Emitter, call: Call, a: Value, b: Value) -> Value:
    a = g.matrix(a, call.get("axis_a", 1))
    b = g.matrix(b, call.get("axis_b", 1))
    return g.MatMul(_flipped(g, a, call["trans_a"]), _flipped(g, b, call["trans_b"]))


@lowers("BatchMatMul", 2, trans_a=FLAG, trans_b=FLAG, broadcast=FLAG)
def _batch_matmul(g: Emitter, call: Call, a: Value, b: Value) -> Value:
    y = g.MatMul(_flipped(g, a, call["trans_a"]), _flipped(g, b, call["trans_b"]))
    return y if rank(y) else g.Reshape(y, [1])


def _flipped(g: Emitter, x: Value, flag: int | None) -> Value:
    last = rank(x) - 1
    return g.Transpose(x, perm=[*range(last - 1), last, last - 1]) if flag and last else x


@lowers("Softmax", axis=int)
def softmax(g: Emitter, call: Call, x: Value) -> Value:
    if (axis := positive(call.get("axis", 1), rank(x))) == rank(x) - 1:
        return g.Softmax(x, axis=-1)
    return g.reshape_like(g.Softmax(g.Flatten(x, axis=axis), axis=-1), x)


@lowers(
    "SpatialBN",
    5,
    "is_test",
    is_test=(1,),
    epsilon=float,
    order=ORDER,
    momentum=float,
    spatial=(1,),
    num_batches=int,
)
def _batch_norm(g: Emitter, call: Call, x: Value, *statistics: Value) -> Value:
    epsilon = call.get("epsilon", 1e-5)
    return in_nchw(g, call, x, lambda x: g.BatchNormalization(x, *statistics, epsilon=epsilon))


@lowers("InstanceNorm", 3, epsilon=float, order=ORDER, is_test=FLAG)
def _instance_norm(g: Emitter, call: Call, x: Value, scale: Value, bias: Value) -> Value:
    epsilon = call.get("epsilon", 1e-5)
    return in_nchw(g, call, x, lambda x: g.InstanceNormalization(x, scale, bias, epsilon=epsilon))


@lowers("PRelu", 2, order=ORDER)
def _prelu(g: Emitter, call: Call, x: Value, slope: Value) -> Value:
    return g.PRelu(x, g.Reshape(slope, [-1] + [1] * (0 if call.is_nhwc else rank(x) - 2)))


@lowers("LRN", 1, "size", size=int, alpha=float, beta=float, bias=float, order=ORDER)
def _lrn(g: Emitter, call: Call, x: Value) -> Lowered:
    size = call["size"]
    alpha = call.get("alpha", 0.0)
    beta = call.get("beta", 0.0)
    if size < 1 or size % 2 == 0 or rank(x) != 4:
        raise UnsupportedError(f"size={size} on {rank(x)} axes, where an odd size on 4 converts")
    bias = call.get("bias", 1.0)
    if not call.wants(1) and min(alpha, beta) > 0:
        return in_nchw(g, call, x, lambda x: g.LRN(x, size=size, alpha=alpha, beta=beta, bias=bias))
    window = [1, 1, size] if call.is_nhwc else [size, 1, 1]
    mean = g.AveragePool(
        g.Unsqueeze(g.Mul(x, x), [1]),
        kernel_shape=window,
        pads=[side // 2 for side in window] * 2,
        count_include_pad=1,
    )
    scale = g.Add(g.Mul(g.Squeeze(mean, [1]), alpha), bias)
    return [g.Mul(x, g.Pow(scale, -beta)), scale]
