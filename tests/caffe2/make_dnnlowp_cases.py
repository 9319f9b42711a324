"""Record what real Caffe2 computes with its DNNLOWP engine. Run it as make_cases.py says.

Caffe2 runs with `force_slow_path`: its fast x86 kernels let sums of two products saturate at 16
bits. Depthwise convolutions do so even then, but not on the narrow net that is recorded here.
"""

from pathlib import Path

import numpy as np
from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace

ENGINE = "DNNLOWP"
rng = np.random.RandomState(0)
arrays = {}


def scale_for(array):
    low, high = min(0, array.min()), max(0, array.max())
    scale = float(np.float32((high - low) / 255))
    return {"Y_scale": scale, "Y_zero_point": round(-low / scale)}


def real(blob):
    found = workspace.FetchInt8Blob(blob)
    return (found.data.astype("f") - found.zero_point) * found.scale


class Recording:
    """A net that runs as it is built, so that each scale can be calibrated."""

    def __init__(self, *shape, **arguments):
        workspace.ResetWorkspace()
        self.fills, self.ops, self.data = [], [], rng.randn(*shape).astype("f")
        workspace.FeedBlob("data", self.data)
        self.x = self.add("Int8Quantize", ["data"], **scale_for(self.data), **arguments)

    def add(self, kind, inputs, engine=None, **arguments):
        blob, engine = f"t{len(self.ops)}", engine or ENGINE
        self.ops.append(core.CreateOperator(kind, inputs, blob, engine=engine, **arguments))
        workspace.RunOperatorOnce(self.ops[-1])
        return blob

    def layer(self, kind, x, shape, **arguments):
        """A Conv or FC, calibrated before any Relu, as when the two were fused afterwards."""
        weight = (rng.randn(*shape) * np.sqrt(2 / np.prod(shape[1:]))).astype("f")
        bias, own = (rng.randn(shape[0]) / 10).astype("f"), scale_for(weight)
        codes = np.rint(weight / own["Y_scale"] + own["Y_zero_point"]).clip(0, 255).astype("u1")
        unit = workspace.FetchInt8Blob(x).scale * own["Y_scale"]
        w, b = (f"{name}{len(self.ops)}" for name in "wb")
        whole = np.rint(bias / unit).astype(int).tolist()
        self.fills += [
            core.CreateOperator(
                "Int8GivenTensorFill", [], w, shape=shape, values=codes.tobytes(), **own
            ),
            core.CreateOperator(
                "Int8GivenIntTensorFill", [], b, shape=shape[:1], values=whole, Y_scale=unit
            ),
        ]
        workspace.RunOperatorsOnce(self.fills[-2:])
        for blob, array in zip("XWB", (real(x), weight, bias)):  # noqa: B905
            workspace.FeedBlob(blob, array)
        plain = {name: value for name, value in arguments.items() if name != "engine"}
        workspace.RunOperatorOnce(
            core.CreateOperator(kind.replace("Relu", ""), list("XWB"), "Y", **plain)
        )
        return self.add(
            "Int8" + kind, [x, w, b], **scale_for(workspace.FetchBlob("Y")), **arguments
        )

    def conv(self, kind, x, channels, kernel=1, group=1, **arguments):
        shape = channels, kernel, kernel, real(x).shape[-1] // group
        window = {"kernel": kernel, "pad": kernel // 2, "group": group, "order": "NHWC"}
        return self.layer(kind, x, shape, **window, **arguments)

    def save(self, title, blob):
        result = self.add("Int8Dequantize", [blob])
        arrays[title + "|in:data"] = self.data
        arrays[title + "|out:" + result] = workspace.FetchBlob(result)
        arrays[title + "|step"] = np.float32(workspace.FetchInt8Blob(blob).scale)
        for half, ops in ("init", self.fills), ("predict", self.ops):
            data = caffe2_pb2.NetDef(name=half, op=ops).SerializeToString()
            arrays[title + "|" + half] = np.frombuffer(data, np.uint8)


def mobilenet(title, width=8, size=32, classes=10):
    """MobileNetV2's 52 convolutions and 10 sums, narrow."""
    net = Recording(2, size, size, 3)
    x = net.conv("ConvRelu", net.x, width, 3, stride=2)
    for stage, count in enumerate([1, 2, 3, 4, 3, 3, 1]):
        for number in range(count):
            stride = 2 if stage in (1, 3) and not number else 1
            y = net.conv("ConvRelu", x, 3 * width) if stage else x
            channels = real(y).shape[-1]
            y = net.conv("ConvRelu", y, channels, 3, channels, stride=stride)
            y = net.conv("Conv", y, width)
            x = net.add("Int8Sum", [x, y], **scale_for(real(x) + real(y))) if number else y
    x = net.conv("ConvRelu", x, 4 * width)
    mean = scale_for(real(x).mean((1, 2)))
    x = net.add("Int8AveragePool", [x], global_pooling=1, order="NHWC", **mean)
    net.save(title, net.layer("FC", x, (classes, 4 * width)))


def operators():
    stated = {"Y_scale": 0.02, "Y_zero_point": 90}
    idle = {"activation_quantization_kind": "l2", "preserve_weight_sparsity": 1}
    window = {"kernel": 3, "pad": 1, "stride": 2, "order": "NHWC"}
    for kind, arguments in [
        ("Int8MaxPool", dict(window, **idle)),
        ("Int8AveragePool", window),
        ("Int8AveragePool", dict(window, followed_by="Relu")),
        ("Int8AveragePoolRelu", window),
        ("Int8Relu", idle),
        ("Int8Sum", {"followed_by": "Relu"}),
        ("Int8SumRelu", {}),
        ("Int8Add", {}),
        ("Int8AddRelu", {}),
    ]:
        net = Recording(2, 5, 6, 4)
        other = [net.conv("Conv", net.x, 4)] if kind[4:7] in ("Sum", "Add") else []
        net.save(
            " ".join([kind, *arguments]), net.add(kind, [net.x, *other], **stated, **arguments)
        )
    for arguments in (
        idle,
        {"followed_by": "Relu"},
        {"engine": "DNNLOWP_ACC16", "nbits_in_non_outlier": 0},
    ):
        net = Recording(2, 5, 6, 4)
        net.save(" ".join(["Int8Conv", *arguments]), net.conv("Conv", net.x, 6, 3, **arguments))
    net = Recording(3, 8)
    net.save("Int8FC followed_by", net.layer("FC", net.x, (5, 8), followed_by="Relu"))
    net = Recording(3, 8, followed_by="Relu")
    net.save("Int8Quantize followed_by", net.x)


if __name__ == "__main__":
    workspace.GlobalInit(["caffe2", "--caffe2_dnnlowp_force_slow_path=1"])
    mobilenet("MobileNetV2")
    operators()
    np.savez_compressed(Path(__file__).parent / "fixtures" / "dnnlowp.npz", **arrays)
