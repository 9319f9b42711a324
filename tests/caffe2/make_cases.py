"""Write fixtures/cases.npz: small nets that vary each operator's arguments, with Caffe2's outputs.

Run it in a Python that has Caffe2:

    python3.9 -m venv c2 && c2/bin/pip install torch==1.10.2 "protobuf<3.21" "numpy<1.24" future six
    c2/bin/python tests/caffe2/make_cases.py
"""

import itertools
from pathlib import Path

import numpy as np
from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace

rng = np.random.RandomState(0)
cases = {}
ORDERS = ("NCHW", "NHWC")
FILLS = {
    "float32": "GivenTensorFill",
    "int32": "GivenTensorIntFill",
    "int64": "GivenTensorInt64Fill",
}


def floats(*shape):
    return (rng.randint(-64, 65, shape) / 32).astype(np.float32).reshape(shape)


def image(order, channels, *sizes):
    return floats(2, channels, *sizes) if order == "NCHW" else floats(2, *sizes, channels)


def fill(name, array, scale=None, zero_point=0):
    kind, values = FILLS.get(str(array.dtype)), array.ravel().tolist()
    if scale is not None:
        kind = "Int8GivenTensorFill" if array.dtype == np.uint8 else "Int8GivenIntTensorFill"
        values = array.tobytes() if array.dtype == np.uint8 else values
        more = {"Y_scale": scale, "Y_zero_point": zero_point}
        return core.CreateOperator(kind, [], name, shape=array.shape, values=values, **more)
    if array.dtype == np.uint8:
        kind, values = "GivenTensorByteStringToUInt8Fill", [array.tobytes()]
    return core.CreateOperator(kind, [], name, shape=array.shape, values=values)


def record(title, ops, feeds, fills, outputs):
    init = caffe2_pb2.NetDef(name="init", op=fills)
    predict = caffe2_pb2.NetDef(name="predict", op=ops, external_output=outputs)
    workspace.ResetWorkspace()
    workspace.RunNetOnce(init)
    for name, array in feeds.items():
        workspace.FeedBlob(name, array.astype(object) if array.dtype.kind == "S" else array)
    workspace.RunNetOnce(predict)
    while title in cases:
        title += "'"
    found = cases[title] = {"in:" + name: array for name, array in feeds.items()}
    for name, net in ("init", init), ("predict", predict):
        found[name] = np.frombuffer(net.SerializeToString(), np.uint8)
    for name in outputs:
        is_int8 = ops[-1].type.startswith("Int8")
        result = workspace.FetchInt8Blob(name).data if is_int8 else workspace.FetchBlob(name)
        found["out:" + name] = result.astype("S") if result.dtype == object else result


def title_of(kind, arrays, arguments):
    shapes = ("x".join(map(str, array.shape)) or "scalar" for array in arrays)
    spelt = (f"{name}={value}".replace(" ", "") for name, value in arguments.items())
    return " ".join([kind, *shapes, *spelt])


def case(kind, *fed, weights=(), outputs=1, **arguments):
    """One operator, which reads the fed arrays and then the weights."""
    feeds = {f"x{n}": array for n, array in enumerate(fed)}
    fills = [fill(f"w{n}", array) for n, array in enumerate(weights)]
    names, inputs = [f"y{n}" for n in range(outputs)], [*feeds, *(op.output[0] for op in fills)]
    op = core.CreateOperator(kind, inputs, names, **arguments)
    record(title_of(kind, [*fed, *weights], arguments), [op], feeds, fills, names)


def int8_case(kind, *fed, fills=(), scale=0.02, zero_point=120, **arguments):
    feeds = {f"x{n}": array for n, array in enumerate(fed)}
    ops = [
        core.CreateOperator(
            "Int8Quantize", x, f"q{n}", Y_scale=0.02 + n / 100, Y_zero_point=120 - 9 * n
        )
        for n, x in enumerate(feeds)
    ]
    inputs = [op.output[0] for op in (*ops, *fills)]
    ops.append(
        core.CreateOperator(kind, inputs, "y", Y_scale=scale, Y_zero_point=zero_point, **arguments)
    )
    record(title_of(kind, fed, arguments), ops, feeds, fills, ["y"])


WINDOWS = [
    {"kernel": 3},
    {"kernels": [2, 3], "strides": [2, 1], "pads": [1, 0, 0, 2]},
    {
        "kernel_h": 3,
        "kernel_w": 2,
        "stride_h": 1,
        "stride_w": 3,
        "pad_t": 2,
        "pad_l": 1,
        "pad_b": 0,
        "pad_r": 0,
    },
    {"kernel": 3, "stride": 2, "pad": 1},
    {"kernel": 3, "stride": 2, "legacy_pad": 1},
    *(
        {"kernel": k, "stride": s, "legacy_pad": 2}
        for k, s in [(2, 1), (3, 2), (4, 3), (1, 2), (1, 3), (2, 5)]
    ),
    *(
        {"kernel": k, "stride": s, "pad": p, "legacy_pad": 3}
        for k, s, p in [(3, 2, 0), (2, 2, 0), (3, 2, 1), (2, 2, 1), (3, 3, 2), (2, 3, 1), (4, 3, 0)]
    ),
]


def kernel_of(window):
    pair = [window.get("kernel", window.get(name)) for name in ("kernel_h", "kernel_w")]
    return window.get("kernels", pair)


def conv_weight(order, outputs, channels, kernel):
    return (
        floats(outputs, channels, *kernel)
        if order == "NCHW"
        else floats(outputs, *kernel, channels)
    )


def windows():
    for order, window in itertools.product(ORDERS, WINDOWS):
        x = image(order, 2, 8, 9)
        case(
            "Conv",
            x,
            weights=[conv_weight(order, 3, 2, kernel_of(window)), floats(3)],
            order=order,
            **window,
        )
        case("MaxPool", x, order=order, **window)
        for flag in 0, 1:
            case("AveragePool", x, order=order, count_include_pad=flag, **window)
    for order in ORDERS:
        x = image(order, 4, 6, 7)
        for extra in (
            {"dilation": 2, "pad": 2},
            {"dilations": [1, 2]},
            {"dilation_h": 2, "dilation_w": 1},
        ):
            case(
                "Conv",
                x,
                weights=[conv_weight(order, 6, 2, [3, 3])],
                order=order,
                kernel=3,
                group=2,
                **extra,
            )
        for sizes in [7], [4, 5, 4]:
            window = {"kernels": [2] * len(sizes), "strides": [2] * len(sizes), "order": order}
            window["pads"] = [1] * len(sizes) + [0] * len(sizes)
            other = image(order, 2, *sizes)
            case(
                "Conv",
                other,
                weights=[conv_weight(order, 3, 2, window["kernels"]), floats(3)],
                **window,
            )
            case("MaxPool", other, **window)
            case("AveragePool", other, **window)
        for kind in "MaxPool", "AveragePool":
            case(kind, x, order=order, global_pooling=1)
        for window in [
            {"kernel": 3},
            {"kernel": 3, "stride": 2, "pad": 1, "adj": 1},
            {"kernels": [2, 3], "strides": [3, 2], "pads": [0, 1, 1, 2], "adjs": [2, 1]},
            {"kernel_h": 3, "kernel_w": 2, "stride_h": 2, "stride_w": 1, "adj_h": 1, "adj_w": 0},
            {"kernel": 3, "stride": 2, "legacy_pad": 1},
            {"kernel": 3, "stride": 2, "legacy_pad": 2},
        ]:
            weights = [conv_weight(order, 4, 3, kernel_of(window)), floats(3)]
            case("ConvTranspose", image(order, 4, 3, 4), weights=weights, order=order, **window)
        case(
            "ConvTranspose",
            x,
            weights=[conv_weight(order, 4, 1, [2, 2])],
            order=order,
            kernel=2,
            group=2,
        )
        for mode in "constant", "reflect", "edge":
            case(
                "PadImage", x, order=order, mode=mode, value=1.5, pad_t=1, pad_l=2, pad_b=0, pad_r=3
            )
        case("PadImage", x, order=order, pads=[1, 0, 2, 1])
        for height, width in (2.0, 3.0), (1.5, 2.3), (0.5, 0.7), (1.1, 1.0):
            case("ResizeNearest", x, order=order, height_scale=height, width_scale=width)
        case("ResizeNearest", x, np.float32([1.7, 2]), order=order)
        case("ResizeNearest", x, weights=[np.float32([2, 1.25])], order=order)
        case("ChannelShuffle", image(order, 6, 2, 3), order=order, group=3)


def layers():
    for order in ORDERS:
        x = image(order, 4, 3, 5)
        statistics = [floats(4), floats(4), floats(4), np.abs(floats(4)) + 0.5]
        case("SpatialBN", x, weights=statistics, order=order, is_test=1, epsilon=0.01)
        case("SpatialBN", image(order, 4, 5), weights=statistics, order=order, is_test=1)
        case("InstanceNorm", x, weights=statistics[:2], order=order, epsilon=0.01)
        for slopes in 1, 4:
            case("PRelu", x, weights=[floats(slopes)], order=order)
        for outputs in 1, 2:
            case("LRN", x, outputs=outputs, order=order, size=3, alpha=0.5, beta=0.75, bias=2.0)
        case("LRN", x, order=order, size=5)
    x = floats(2, 3, 4, 5)
    for axis in 0, 1, 2, 3, -1, -3:
        case("Softmax", x, axis=axis)
    for axis, axis_w, shape in (
        (1, 1, [6, 60]),
        (2, 1, [6, 4, 5]),
        (3, 2, [2, 3, 5]),
        (-1, -1, [6, 5]),
    ):
        case("FC", x, weights=[floats(*shape), floats(6)], axis=axis, axis_w=axis_w)
    case("FCTransposed", x, weights=[floats(60, 6), floats(6)])
    for a, b in itertools.product((0, 1), repeat=2):
        left, right = [3, 4][:: 1 - 2 * a], [4, 5][:: 1 - 2 * b]
        case("MatMul", floats(*left), floats(*right), trans_a=a, trans_b=b)
        case("BatchMatMul", floats(2, *left), floats(2, *right), trans_a=a, trans_b=b)
    case("MatMul", x, floats(2, 10, 3), axis_a=2, axis_b=2)
    for left, right in ([2, 1, 3, 4], [5, 4, 2]), ([4], [2, 4, 3]), ([2, 3, 4], [4]), ([4], [4]):
        case("BatchMatMul", floats(*left), floats(*right), broadcast=1)


def elementwise():
    x = floats(2, 3, 4, 5)
    for kind in "Abs", "Exp", "Negative", "Softsign", "LeakyRelu", "Elu", "Scale", "Clip", "Alias":
        case(kind, x[0])
    for kind in "Log", "Sqrt":
        case(kind, np.abs(x[0]) + 1)
    case("LeakyRelu", x[0], alpha=0.3)
    case("Clip", x[0], min=-0.5)
    case("Clip", x[0], max=0.25)
    for kind in "Sum", "Max", "Min":
        case(kind, floats(3, 2), floats(3, 2), floats(3, 2))
    for kind in "Add", "Sub", "Mul", "Div":
        case(kind, x, floats(3, 1, 5) + 3)
        for shape, more in (
            ([4, 5], {}),
            ([3, 4], {"axis": 1}),
            ([2], {"axis": 0}),
            ([1], {"axis": 2}),
        ):
            case(kind, x, weights=[floats(*shape) + 3], broadcast=1, **more)
    case("Add", x, floats(3), broadcast=1, axis_str="C")
    case("Add", x, floats(5), broadcast=1, axis_str="C", order="NHWC")
    case("Add", x, floats(1, 3, 1), broadcast=1, axis=0)
    case("Div", np.int32([7, -7, 9]), np.int32([2, 2, -4]))
    for kind in "EQ", "LT", "GT":
        case(kind, np.int32([1, 2, 3]), np.int32([2, 2, 2]))
    for kind in "And", "Or":
        case(kind, x[0, 0] > 0, x[0, 1] > 0)
    for to in 2, 5, 9, 10, 13, "int32", "DOUBLE":
        case("Cast", x[0, 0] * 4, to=to)
    case("Where", floats(3) > 0, floats(3, 2), floats(3, 2), broadcast_on_rows=1)
    case("Where", floats(6) > 0, floats(6) > 0, floats(6) > 0)
    case("Where", np.array([True, False]), np.array([b"a", b"b"]), np.array([b"c", "é".encode()]))
    case("ConstantFill", x[0], value=2.5, extra_shape=[2])
    case("ConstantFill", np.int64([2, 3]), value=7, input_as_shape=1)
    case("ConstantFill", x[0, 0], value=3, dtype=2)
    case("ConstantFill", x[0, 0], value="word", dtype=4)


def shapes():
    x = floats(2, 3, 4, 6)
    case("Reshape", x, outputs=2, shape=[0, -1, 2])
    for dtype in np.int32, np.int64:
        case("Reshape", x, dtype([0, 6, -1]), outputs=2)
        case("Slice", x, dtype([0, 1, 0, 0]), dtype([-1, -2, -1, -1]))
    case("Reshape", x, weights=[np.int32([-1, 4])], outputs=2)
    case("Slice", x, starts=[0, 0, -3, 0], ends=[-1, -1, -1, -1])
    case("Slice", x, starts=[0, 0, 0, 2], ends=[2, 3, 4, 5])
    case("Slice", x, weights=[np.int32([0, 0, 1, 0]), np.int32([-1, -1, 3, -1])])
    for axis in 0, 2, 4:
        case("Flatten", x, axis=axis)
    for kind in "FlattenToVec", "Transpose", "NCHW2NHWC", "NHWC2NCHW", "Shape":
        case(kind, x)
    case("Shape", x, axes=[3, 1])
    case("NCHW2NHWC", x[0])
    case("ExpandDims", x, dims=[5, 0])
    case("Squeeze", x[:, :1, :, :1], dims=[3, 1])
    for more in (
        {},
        {"order": "NHWC"},
        {"axis": -2},
        {"axis": 4, "add_axis": 1},
        {"axis": -1, "add_axis": 1},
    ):
        case("Concat", x, x + 1, outputs=2, **more)
    for more in {}, {"order": "NHWC"}, {"axis": -1, "split": [1, 2, 3]}, {"axis": 1, "add_axis": 1}:
        case("Split", x, outputs=3, **more)
    case("Split", x, np.int32([1, 3]), outputs=2, axis=2)
    words = np.array([b"cat", b"", "naïve".encode()])
    case("Concat", words, words[:2], outputs=2, axis=0)
    case("Gather", words, np.int32([2, 0, 1]))


def lookups():
    x = floats(3, 4, 5)
    for axis in 0, 1, 2, -1:
        case("Gather", x, np.int64([[2, 0], [1, 1]]), axis=axis)
    case("Gather", x, np.int32([-1, 0]), wrap_indices=1)
    case("BatchGather", x, np.int32([[3, 0], [1, 1]]))
    case("BatchGather", x, np.int32([[3, 0], [1, 1], [2, 0]]), match_outer=1)
    workspace.FeedBlob("table", floats(7, 4) * np.float32([[1e-3], [1], [0], [50], [1], [1], [1]]))
    workspace.RunOperatorOnce(
        core.CreateOperator("FloatToFused8BitRowwiseQuantized", "table", "fused")
    )
    fused = workspace.FetchBlob("fused")
    case("Fused8BitRowwiseQuantizedToFloat", fused)
    for lengths in [2, 0, 3], [0, 0, 1, 4, 0], [0, 0]:
        indices = rng.randint(7, size=sum(lengths))
        for suffix, table in ("", floats(7, 4)), ("", floats(7, 2, 3)), ("Fused8BitRowwise", fused):
            for kind in "Sum", "Mean":
                case(f"SparseLengths{kind}{suffix}", table, indices, np.int32(lengths))
            weights = floats(len(indices))
            case(
                f"SparseLengthsWeightedSum{suffix}",
                table,
                weights,
                np.int32(indices),
                np.int32(lengths),
            )


def int8_weights(*shape):
    codes = rng.randint(256, size=shape).astype(np.uint8)
    bias = rng.randint(-3000, 3000, shape[0]).astype(np.int32)
    return [fill("w", codes, 0.004, 131), fill("b", bias, 0.004 * 0.02)]


def int8():
    x = image("NHWC", 4, 8, 9)
    for window in WINDOWS[:8] + WINDOWS[11:14]:
        weights = int8_weights(3, *kernel_of(window), 4)
        int8_case("Int8Conv", x, fills=weights, scale=0.05, order="NHWC", **window)
        int8_case("Int8MaxPool", x, order="NHWC", **window)
        int8_case("Int8AveragePool", x, scale=0.01, zero_point=100, order="NHWC", **window)
    for more in {"group": 4, "pad": 1}, {"group": 4, "dilation": 2}:
        int8_case("Int8ConvRelu", x, fills=int8_weights(4, 3, 3, 1), order="NHWC", kernel=3, **more)
    for kind in "Int8MaxPool", "Int8AveragePool":
        int8_case(kind, x, order="NHWC", global_pooling=1)
        int8_case(kind + "Relu", x, order="NHWC", kernel=2)
    int8_case("Int8FC", x[:, :2, :2], fills=int8_weights(5, 16), scale=0.05)
    int8_case("Int8Relu", x)
    int8_case("Int8Flatten", x)
    for kind in "Int8Sum", "Int8SumRelu", "Int8Add", "Int8AddRelu":
        int8_case(kind, x, image("NHWC", 4, 8, 9), scale=0.04, zero_point=90)
    for kind, other in itertools.product(
        ("Int8Softmax", "Int8Sigmoid"), (floats(3, 6), floats(2, 1, 2, 3))
    ):
        int8_case(kind, other, scale=1 / 256, zero_point=0)


if __name__ == "__main__":
    for group in windows, layers, elementwise, shapes, lookups, int8:
        group()
    arrays = {
        f"{title}|{key}": array for title, found in cases.items() for key, array in found.items()
    }
    np.savez_compressed(Path(__file__).parent / "fixtures" / "cases.npz", **arrays)
    print(len(cases), "cases")
