"""Many kinds of layer, on [batch, length, 8], whose axes are freed after PyTorch has fixed them.

`python -m tests.graph.layers` tries them all, from both exporters, and counts the outcomes.
"""

import contextlib
import io
import math
import warnings
from collections import Counter

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import nn

import netwright as nw
from netwright.errors import GraphError


class Layer(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.dense, self.function, self.parts = nn.Linear(8, 8), function, nn.ModuleList(parts)
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        self.table = nn.Parameter(torch.randn(64, 8))

    def forward(self, x):
        return self.function(self, self.dense(x), int(x.shape[0]), int(x.shape[1]))


def channels(*parts):
    return Layer(lambda m, h, b, t: m.parts[0](h.transpose(1, 2)), nn.Sequential(*parts))


def image(*parts):
    return Layer(lambda m, h, b, t: m.parts[0](h[:, None]), nn.Sequential(*parts))


def recurrent(kind, pick, **options):
    return Layer(lambda m, h, b, t: pick(m.parts[0](h)), kind(8, 4, batch_first=True, **options))


def attention(m, h, b, t, causal=False):
    q = h.view(b, t, 2, 4).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(q, q.sin(), q.cos(), is_causal=causal)
    return mixed.transpose(1, 2).reshape(b, t, 8)


def layers():
    """Return each layer, and the axes that must be freed: N for the batch and T for the length."""
    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, activation="gelu")
    plain = {
        "gelu": ("NT", lambda h, b, t: F.gelu(h) + F.gelu(h, approximate="tanh")),
        "hard swish": ("NT", lambda h, b, t: h * F.relu6(h + 3) / 6 + F.hardswish(h)),
        "layer norm": ("NT", lambda h, b, t: F.layer_norm(h, [8])),
        "normalize": ("NT", lambda h, b, t: F.normalize(h, dim=1)),
        "softmax over time": ("NT", lambda h, b, t: h.softmax(1)),
        "cumulative sum": ("NT", lambda h, b, t: h.cumsum(1)),
        "mean": ("NT", lambda h, b, t: h.mean(1) + h.amax(1)),
        "last and first": ("NT", lambda h, b, t: h[:, -1] + h[:, 0]),
        "difference": ("NT", lambda h, b, t: h[:, 1:] - h[:, :-1]),
        "every other": ("NT", lambda h, b, t: h[:, ::2]),
        "shifted": ("NT", lambda h, b, t: F.pad(h, (0, 0, 1, -1))),
        "flip": ("NT", lambda h, b, t: h.flip(1)),
        "rows of tokens": ("NT", lambda h, b, t: h.reshape(b * t, 8).tanh().view(b, t, 8)),
        "flat": ("NT", lambda h, b, t: h.reshape(b, -1)),
        "gated": ("NT", lambda h, b, t: F.glu(h)),
        "einsum": ("NT", lambda h, b, t: torch.einsum("btc,bsc->bts", h, h)),
        "column of ones": ("NT", lambda h, b, t: torch.cat([h, torch.ones(b, t, 1)], 2)),
        "lower triangle": ("NT", lambda h, b, t: (h @ h.transpose(1, 2)).tril()),
        "masked": ("NT", lambda h, b, t: h.masked_fill(h > 0.3, 0.0)),
        "stacked": ("NT", lambda h, b, t: torch.stack([h, -h], 0).amax(0)),
        "own best": ("NT", lambda h, b, t: h[torch.arange(b), h[..., 0].argmax(1)]),
        "gather": ("NT", lambda h, b, t: h.gather(1, h.argmax(1, keepdim=True))),
        "variance": ("N", lambda h, b, t: h.var(1)),
        "by length": ("N", lambda h, b, t: h.sum(1) / t),
        "by length less one": ("N", lambda h, b, t: h.square().sum(1) * (1 / (t - 1))),
        "by its root": ("N", lambda h, b, t: h / math.sqrt(t)),
        "by its logarithm": ("N", lambda h, b, t: h * math.log(t)),
        "plus length": ("N", lambda h, b, t: h + t),
        "by elements": ("N", lambda h, b, t: h.transpose(1, 2) @ h / (8 * t)),
        "scores by length": ("N", lambda h, b, t: h @ h.transpose(1, 2) / t),
        "by length less two": ("N", lambda h, b, t: h.sum(1) / (t - 2.5)),
        "geometric mean": ("N", lambda h, b, t: h.abs().prod(1) ** (1 / t)),
        "two samples": ("N", lambda h, b, t: h[:, :: t // 2]),
        "ramp": ("N", lambda h, b, t: h * torch.linspace(0, 1, t)[:, None]),
        "middle": ("N", lambda h, b, t: h[:, t // 2]),
        "last by number": ("N", lambda h, b, t: h[:, t - 1]),
        "first half": ("N", lambda h, b, t: h[:, : t // 2]),
        "last half": ("N", lambda h, b, t: h[:, -(t // 2) :]),
        "halves": ("N", lambda h, b, t: h.chunk(2, 1)[1]),
        "pieces": ("N", lambda h, b, t: sum(h.split(4, 1))),
        "unrolled": ("N", lambda h, b, t: sum(step.tanh() for step in h.unbind(1))),
        "roll": ("N", lambda h, b, t: h.roll(1, 1) + h.roll(t // 2, 1)),
        "sort": ("N", lambda h, b, t: h.sort(1)[0]),
        "top": ("N", lambda h, b, t: h.topk(t // 2, 1)[0]),
        "padded to a size": ("N", lambda h, b, t: F.pad(h, (0, 0, 0, 40 - t))),
        "padded in front": ("N", lambda h, b, t: F.pad(h, (0, 0, 40 - t, 0))),
        "zeros after": ("N", lambda h, b, t: torch.cat([h, torch.zeros(b, t, 8)], 1)),
        "spread": ("N", lambda h, b, t: h.mean(1, keepdim=True).expand(b, t, 8)),
        "repeated": ("N", lambda h, b, t: h.mean(1, keepdim=True).repeat(1, t, 1)),
        "patches": ("N", lambda h, b, t: h.view(b, t // 4, -1)),
        "segments": ("N", lambda h, b, t: h.view(b, 4, t // 4, 8).mean(2)),
        "windows": ("N", lambda h, b, t: h.unfold(1, 3, 1).sum(-1)),
        "set last": ("N", lambda h, b, t: h.index_fill(1, torch.tensor([t - 1]), 0.0)),
        "resized": ("N", lambda h, b, t: F.interpolate(h.transpose(1, 2), size=2 * t)),
        "pooled by thirds": ("N", lambda h, b, t: F.max_pool1d(h.transpose(1, 2), t // 2)),
        "all but a sixth": ("N", lambda h, b, t: h[:, : -(t // 6 + 1)]),
        "centred in a frame": ("N", lambda h, b, t: F.pad(h, (0, 0, 10 - t // 2, 10 - t // 2))),
        "odd frame": ("N", lambda h, b, t: F.pad(h, (0, 0, 17 - t, 0))),
        "cropped": ("N", lambda h, b, t: F.pad(h, (0, 0, -(t // 4), -(t // 4)))),
        "band": ("N", lambda h, b, t: (h @ h.transpose(1, 2)).triu(t // 16 + 2)),
        "wide window": ("N", lambda h, b, t: F.avg_pool1d(h.transpose(1, 2), t - 1)),
        "by batch": ("T", lambda h, b, t: h / b if b > 1 else h),
        "by root of batch": ("T", lambda h, b, t: h * b**-0.5 if b > 1 else h),
        "centred": ("T", lambda h, b, t: h - h.mean(0)),
        "by maximum": ("T", lambda h, b, t: h / h.max()),
        "above all": ("T", lambda h, b, t: h * (h.sum() > 1e3)),
        "softmax over rows": ("T", lambda h, b, t: h.softmax(0)),
        "less first row": ("T", lambda h, b, t: h - h[:1]),
        "reversed rows": ("T", lambda h, b, t: h.flip(0)),
        "pairs": ("T", lambda h, b, t: h[:, 0] @ h[:, 0].T),
    }
    found = {
        name: (axes, Layer(lambda m, h, b, t, function=function: function(h, b, t)))
        for name, (axes, function) in plain.items()
    }
    return found | {
        "attention": ("NT", Layer(attention)),
        "causal attention": ("N", Layer(lambda *given: attention(*given, causal=True))),
        "encoder": ("NT", Layer(lambda m, h, b, t: m.parts[0](h), encoder)),
        "class token": ("NT", Layer(lambda m, h, b, t: torch.cat([m.token.expand(b, 1, 8), h], 1))),
        "positions": ("N", Layer(lambda m, h, b, t: h + m.table[:t])),
        "LSTM": ("NT", recurrent(nn.LSTM, lambda result: result[0])),
        "deep LSTM": (
            "NT",
            recurrent(nn.LSTM, lambda result: result[1][0][-1], num_layers=2, bidirectional=True),
        ),
        "GRU": ("NT", recurrent(nn.GRU, lambda result: result[0][:, -1])),
        "convolution": ("NT", channels(nn.Conv1d(8, 4, 3, 2, 1), nn.BatchNorm1d(4), nn.SiLU())),
        "transposed": ("NT", channels(nn.ConvTranspose1d(8, 4, 4, 2, 1))),
        "causal": ("NT", channels(nn.ConstantPad1d((2, 0), 0.0), nn.Conv1d(8, 4, 3))),
        "reflected": ("NT", channels(nn.ReflectionPad1d(2), nn.InstanceNorm1d(8, affine=True))),
        "group norm": ("NT", channels(nn.GroupNorm(2, 8))),
        "pooling": ("NT", image(nn.Conv2d(1, 4, 3, 1, 1), nn.MaxPool2d(2), nn.AvgPool2d(2))),
        "head": ("NT", image(nn.Conv2d(1, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())),
        "upsampled": ("NT", image(nn.Upsample(scale_factor=2, mode="bilinear"))),
        "shuffled": ("NT", image(nn.Conv2d(1, 4, 1), nn.PixelShuffle(2))),
        "four bins": ("N", channels(nn.AdaptiveAvgPool1d(4))),
        "four peaks": ("N", channels(nn.AdaptiveMaxPool1d(4))),
        "one peak": ("N", channels(nn.AdaptiveMaxPool1d(1))),
    }


@contextlib.contextmanager
def exporting():
    """PyTorch warns that tracing fixes sizes, which is wanted here, and of its own older parts."""
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
        warnings.filterwarnings("ignore", module=r"torch\.|copyreg")
        warnings.filterwarnings("ignore", "You are using the legacy TorchScript|.*_flat_weights")
        yield


def frozen(module, shape, dynamo):
    """Return a module as a model in which every size is fixed."""
    example, names = (torch.randn(shape),), {"input_names": ["x"], "output_names": ["y"]}
    with exporting():
        if dynamo:
            return torch.onnx.export(module.eval(), example, verbose=False, **names).model_proto
        torch.onnx.export(module.eval(), example, file := io.BytesIO(), dynamo=False, **names)
    return onnx.load_from_string(file.getvalue())


def outcome(module, model, shape, axes):
    """Free axes, and return "right", "wrong" or the refusal."""
    net = nw.Net(model)
    try:
        net.set_shape("x", [*(a if a in axes else n for a, n in zip("NT", shape, strict=False)), 8])
    except GraphError as error:
        return str(error)
    for sizes in (5, 20), (1, 36):
        chosen = zip("NT", sizes, shape, strict=False)
        x = torch.randn(*(new if axis in axes else old for axis, new, old in chosen), 8)
        expected = module(x).detach().numpy()
        try:
            actual = net.run({"x": x.numpy()})["y"]
        except GraphError:
            return "wrong"
        if actual.shape != expected.shape or not np.allclose(actual, expected, 1e-3, 1e-4):
            return "wrong"
    return "right"


def main(export=frozen):
    counts = Counter()
    for name, (expected, module) in layers().items():
        for dynamo in False, True:
            for shape in (1, 12, 8), (2, 8, 8), (4, 16, 8):
                if (name.startswith("by") and "batch" in name and shape[0] == 1) or not (
                    model := export(module.eval(), shape, dynamo)
                ):
                    continue
                for axes in "N", "T", "NT":
                    result = outcome(module, model, shape, axes)
                    is_expected = set(axes) <= set(expected)
                    counts[result if result in ("right", "wrong") else "refused"] += 1
                    if result == "wrong" or (is_expected and result != "right"):
                        print(name, shape, f"{dynamo=}", axes, result[:300], flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
