"""Convolutions, pools, and the other operators on images."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from netwright._onnx.types import contradict
from netwright.caffe2._lowering.emitter import Emitter, UnsupportedError, dims, rank
from netwright.caffe2._lowering.registry import FLAG, ORDER, Call, Kind, in_nchw, lowers

_VALID, _SAME, _CAFFE = 1, 2, 3  # `legacy_pad`


def _spellings(*names: str) -> dict[str, Kind]:
    found: dict[str, Kind] = {}
    for name in names:
        found |= {f"{name}s": list, name: int} | {f"{name}_{side}": int for side in _sides(name)}
    return found


def _sides(name: str) -> str:
    return "tlbr" if name == "pad" else "hw"


_SHARED: dict[str, Kind] = {"order": ORDER, "legacy_pad": (0, _VALID, _SAME, _CAFFE)}
_WINDOW = _SHARED | _spellings("kernel", "stride", "pad", "dilation") | {"global_pooling": FLAG}
CONV: dict[str, Kind] = {**_WINDOW, "group": int, "no_bias": FLAG, "global_pooling": (0,)}
POOL = _WINDOW | {"count_include_pad": FLAG}


def _setting(call: Call, name: str, count: int, default: int | None) -> list[int]:
    """Read one of `kernel`, `kernel_h` and `kernel_w`, and `kernels`, or their like."""
    sides = [call[f"{name}_{side}"] for side in _sides(name)]
    spelt = [list(call[f"{name}s"])] if call[f"{name}s"] else []
    if call[name] is not None:
        spelt.append([call[name]] * len(sides))
    if None not in sides:
        spelt.append(sides)
    elif any(side is not None for side in sides):
        raise UnsupportedError(f"only some of {name}_{'/'.join(_sides(name))}")
    if not spelt and default is None:
        raise UnsupportedError(f"no {name}")
    found: list[Any] = spelt[0] if spelt else [default] * count
    if any(other != found for other in spelt):
        raise UnsupportedError(f"spellings of {name} that disagree")
    if len(found) != count or min(found) < int(name not in ("pad", "adj")):
        raise UnsupportedError(f"{name}s {found} for an input that needs {count}")
    return found


def _axes(x: Value) -> int:
    if rank(x) < 3:
        raise UnsupportedError(f"an input of {rank(x)} axes, which is no image")
    return rank(x) - 2


def _window(g: Emitter, call: Call, x: Value, kernel: list[int]) -> tuple[Value, dict[str, object]]:
    """Return an NCHW input, cropped if need be, and the ONNX attributes of the window on it."""
    count = len(kernel)
    mode = call.get("legacy_pad", 0)
    strides = _setting(call, "stride", count, 1)
    pads = _setting(call, "pad", 2 * count, 0)
    dilations = _setting(call, "dilation", count, 1)
    attributes: dict[str, object] = {"kernel_shape": kernel, "strides": strides}
    if max(dilations) > 1:
        if mode in (_SAME, _CAFFE) or "Pool" in call.type:
            raise UnsupportedError("dilation in a pool, or with that legacy_pad")
        attributes["dilations"] = dilations
    if mode in (_VALID, _SAME) and any(pads):
        raise UnsupportedError(f"pads together with legacy_pad={mode}")
    axes = list(zip(dims(x)[2:], kernel, strides, pads[:count], strict=True))
    if mode == _SAME and all(stride <= size for _, size, stride, _ in axes):
        return x, attributes | {"auto_pad": "SAME_UPPER"}
    if mode == _SAME:
        needed = [size - stride + -_fixed(length) % stride for length, size, stride, _ in axes]
        heads = [int(total / 2) for total in needed]
        pads = heads + [total - head for total, head in zip(needed, heads, strict=True)]
        if min(heads) < 0:
            x = g.Slice(
                x, [max(0, -head) for head in heads], [2**62] * count, list(range(2, 2 + count))
            )
        pads = [max(0, pad) for pad in pads]
    elif mode == _CAFFE:
        # Rounding up is rounding down with stride - 1 more padding. Capping that at kernel - 1
        # drops a last window that starts outside, which Caffe2 does only if there is a pad.
        for length, size, stride, pad in axes:
            if not pad and stride > size and 0 < (_fixed(length) - size) % stride <= stride - size:
                raise UnsupportedError("legacy_pad=3 with a window that holds no pixel")
        pads[count:] = [min(pad + stride - 1, size - 1) for _, size, stride, pad in axes]
    return x, attributes | {"pads": pads}


def _fixed(length: int | None) -> int:
    if length is None:
        raise UnsupportedError("legacy_pad with a stride above the kernel, on images of any size")
    return length


def _kernel(call: Call, x: Value, weight: Value) -> list[int]:
    given = dims(weight)[2:]
    kernel = _setting(call, "kernel", _axes(x), None)
    if contradict((None, ir.Shape(given)), (None, ir.Shape(kernel))):
        raise UnsupportedError(f"kernel {kernel} for a weight whose kernel is {given}")
    return kernel


@lowers("Conv Conv1D Conv2D Conv3D", (2, 3), **CONV)
def _conv(g: Emitter, call: Call, x: Value, weight: Value, *bias: Value) -> Value:
    weight = g.channels_first(weight) if call.is_nhwc else weight
    return in_nchw(g, call, x, lambda x: convolve(g, call, x, weight, *bias))


def convolve(g: Emitter, call: Call, x: Value, weight: Value, *bias: Value) -> Value:
    x, attributes = _window(g, call, x, _kernel(call, x, weight))
    channels = dims(x)[1]
    own = dims(weight)[1]
    group = call.get("group", 1)
    if channels and own and channels != own * group:
        raise UnsupportedError(f"{channels} input channels for a weight that takes {own * group}")
    return g.Conv(x, weight, *bias, group=group, **attributes)


@lowers(
    "ConvTranspose",
    (2, 3),
    **_SHARED | _spellings("kernel", "stride", "pad", "adj"),
    group=int,
    no_bias=FLAG,
)
def _conv_transpose(g: Emitter, call: Call, x: Value, weight: Value, *bias: Value) -> Value:
    weight = g.channels_first(weight) if call.is_nhwc else weight
    kernel = _kernel(call, x, weight)
    strides = _setting(call, "stride", 2, 1)
    pads = _setting(call, "pad", 4, 0)
    extra = _setting(call, "adj", 2, 0)
    if call["legacy_pad"] and (any(pads) or call["legacy_pad"] == _CAFFE):
        raise UnsupportedError(f"legacy_pad={call['legacy_pad']} with pads {pads}")
    if extra[0] >= strides[0] or extra[1] >= strides[1]:
        raise UnsupportedError("adj as large as the stride, where Caffe2 misreads its own buffer")
    attributes = {"kernel_shape": kernel, "strides": strides, "pads": pads, "output_padding": extra}
    group = call.get("group", 1)
    return in_nchw(
        g, call, x, lambda x: g.ConvTranspose(x, weight, *bias, group=group, **attributes)
    )


@lowers("MaxPool MaxPool1D MaxPool2D MaxPool3D", **POOL)
@lowers("AveragePool AveragePool1D AveragePool2D AveragePool3D", **POOL)
def _pool(g: Emitter, call: Call, x: Value) -> Value:
    return in_nchw(g, call, x, lambda x: pool(g, call, x, call.get("count_include_pad", 0)))


def pool(g: Emitter, call: Call, x: Value, counts_pads: int) -> Value:
    kind = "MaxPool" if "Max" in call.type else "AveragePool"
    count = _axes(x)
    if call["global_pooling"]:
        if any(_setting(call, "pad", 2 * count, 0)) or call["legacy_pad"] == _SAME:
            raise UnsupportedError("global_pooling with padding")
        return g.apply(f"Global{kind}", x)
    x, attributes = _window(g, call, x, _setting(call, "kernel", count, None))
    if kind == "AveragePool":
        attributes["count_include_pad"] = counts_pads
    return g.apply(kind, x, **attributes)


@lowers(
    "PadImage",
    **_spellings("pad"),
    order=ORDER,
    mode=("constant", "reflect", "edge"),
    value=float,
    kernel=int,
)
def _pad_image(g: Emitter, call: Call, x: Value) -> Value:
    top, left, bottom, right = _setting(call, "pad", 4, 0)
    pads = [0, 0, top, left, 0, 0, bottom, right]
    if call.is_nhwc:
        pads = [0, top, left, 0, 0, bottom, right, 0]
    return g.Pad(x, pads, call.get("value", 0.0), mode=call.get("mode", "constant"))


@lowers("ResizeNearest", (1, 2), height_scale=float, width_scale=float, order=ORDER)
def _resize_nearest(g: Emitter, call: Call, x: Value, given: Value | None = None) -> Value:
    scales: Any = np.array([call.get(f"{side}_scale", 1.0) for side in ("height", "width")], "f4")
    if given is not None:
        scales = None if given.const_value is None else given.const_value.numpy()
    if rank(x) != 4 or (scales is not None and (scales.shape != (2,) or not min(scales) > 0)):
        raise UnsupportedError("anything but two positive scales on an input of 4 axes")
    if scales is not None and not (scales % 1).any():
        modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return in_nchw(
            g, call, x, lambda x: g.Resize(x, None, np.array([1, 1, *scales], "f4"), **modes)
        )
    # Resize rounds fractions its own way, so pick the rows and columns as Caffe2 does.
    for number, axis in enumerate((1, 2) if call.is_nhwc else (2, 3)):
        length = g.Squeeze(g.sizes(x, axis, axis + 1), [0])
        known = dims(x)[axis]
        scale = g.Gather(given, number) if scales is None else scales[number]
        count = g.Floor(g.Mul(g.cast(length, ir.DataType.FLOAT), scale))
        sources = g.cast(g.Div(g.Range(0.0, count, 1.0), scale), ir.DataType.INT64)
        picks = g.Min(sources, g.Sub(length, 1))
        if scales is not None and known is not None:
            picks.shape = ir.Shape([int(np.float32(known) * scale)])
        x = g.Gather(x, picks, axis=axis)
    return x


@lowers("ChannelShuffle", group=int, order=ORDER, kernel=int)
def _channel_shuffle(g: Emitter, call: Call, x: Value) -> Value:
    axis = rank(x) - 1 if call.is_nhwc else 1
    group = call.get("group", 1)
    shape = g.Concat(g.sizes(x, 0, axis), [group, -1], g.sizes(x, axis + 1), axis=0)
    order = [*range(axis), axis + 1, axis, *range(axis + 2, rank(x) + 1)]
    return g.reshape_like(g.Transpose(g.Reshape(x, shape), perm=order), x)
