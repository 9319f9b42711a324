"""Expressions for the sweep of PyTorch's operators, and the values that they are tried at.

`x` and `y` are [8, 24] of one dtype. `k` has indices below 6, `m` is a mask, and `s` has shifts.
"""

import numpy as np
import torch
import torch.nn.functional as F


def listed(text):
    return [case.strip() for line in text.splitlines() for case in line.split(";") if case.strip()]


ANY = listed("""
    x + y; x - y; x * y; x / y; x / 3; -x; x.abs(); x.sign(); x * x; torch.add(x, y, alpha=2); 1 - x
    x // y; x // 7; x // -7; x % y; x % 7; x % -7; 7 % y; x.fmod(y); x.fmod(-7)
    torch.div(x, y, rounding_mode="floor"); torch.div(x, y, rounding_mode="trunc")
    torch.div(x, 60, rounding_mode="floor"); torch.div(x, -60, rounding_mode="trunc")
    x ** 2; x ** 3; x.square(); x.maximum(y); x.minimum(y); x.relu()
    x.clamp(-5, 5); x.clamp(min=0); x.clamp(max=9); x.clamp_min(1); x.clamp(y, y.abs())
    x.clamp(3, 1)
    x == y; x != y; x < y; x >= y; x > 2.5; x.signbit(); x.where(m, y); x.masked_fill(m, 0)
    x.logical_and(y); x.logical_not(); x.logical_xor(y); x.any(1); x.all(1); x.any()
    x.count_nonzero(1)
    x.bool(); x.float(); x.half(); x.double(); x.bfloat16().float()
    x.amax(1); x.amin(1); x.max(); x.min(); x.max(1); x.min(0); x.argmax(1); x.argmin(1); x.argmax()
    x.aminmax(dim=1)
    x.abs().sum(1); x.abs().sum(); x.abs().cumsum(1); x[:, :3].prod(1); x.diff()
    x.sort(1)[0]; x.sort(1, True)[0]; x.topk(3)[0]; x.topk(3, largest=False)[0]
    x.tril(); x.triu(1); x.flip(1); x.roll(30, 1); x.roll(-3); x.diagonal(1)
    x.gather(1, k); x[k]; x[:, k[0] - 6]; x[k, k]; x.index_select(1, k[0]); x.take_along_dim(k, 1)
    x[m]
    x.scatter_add(1, k, y); x.index_add(1, k[0], y); x.index_add(1, k[0], y, alpha=2)
    x.index_fill(1, k[0], 1)
    x.scatter(1, k, 2); x.scatter(1, k, y)
    x.index_put((k[:, 0],), y, True); x.index_put((k, k), y, True); x.index_put((k[:, 0] - 6,), y)
    x.index_put((m,), y[0, 0])
    x.index_put((torch.arange(8),), y, True); x.clamp(0, 1).clamp(2, 3); x.clamp(-9, -2).relu()
    x.clamp_max(-1)
    x.index_put((m,), y[0, 0], True); x.index_copy(1, k[0], y); x.masked_scatter(m, y)
    x.nonzero(); F.pad(x, (1, 2), value=3); x.repeat_interleave(2, 1); x.heaviside(y)
    torch.bucketize(x, torch.tensor([-9, 0, 1, 50]).to(x.dtype))
    torch.bucketize(x, torch.tensor([-9, 0, 1, 50]).to(x.dtype), right=True)
""") + [
    f"x.scatter_reduce(1, k, y, {how!r}, include_self={own})"
    for how in ("sum", "prod", "mean", "amax", "amin")
    for own in (True, False)
]

FLOATS = listed("""
    x.exp(); x.exp2(); x.expm1(); x.expm1() / x; x.log(); x.log2(); x.log10(); x.log1p()
    x.log1p() / x; x.sqrt(); x.rsqrt(); x.reciprocal()
    x.sin(); x.cos(); x.tan(); x.asin(); x.acos(); x.atan(); x.atan2(y); x.sinh(); x.cosh()
    x.tanh(); x.sinc()
    x.asinh(); x.acosh(); x.atanh(); x.erf(); x.erfc(); x.erfc().log(); torch.special.erfcx(x)
    torch.special.ndtr(x); torch.special.log_ndtr(x)
    x.sigmoid(); x.sigmoid().log(); x.logit(); x.logit(1e-2); x.logaddexp(y); x.logaddexp2(y)
    x.xlogy(y)
    torch.special.xlog1py(x, y); torch.special.entr(x); x.lerp(y, 0.25); x.lerp(y, 1.0); x.frac()
    x.ldexp(s)
    x ** y; x ** 0.5; x ** -1; x.abs() ** -0.5; 2 ** x; x.round(decimals=2); x.round(decimals=-1)
    x // 0.1; x % 0.1; x.deg2rad()
    x.floor(); x.ceil(); x.round(); x.trunc(); x / (y.abs() + 1e-8); (x.abs() + 1e-12).log()
    (x.nan_to_num() * 0.999999 == x)
    (1 - x.sigmoid()).log(); x.abs().sum(1, dtype=torch.float64)
    x.abs().mean(1, dtype=torch.float32); x.diagonal(-2)
    x.isnan(); x.isinf(); x.isfinite(); x.isneginf(); x.nan_to_num(); x.isclose(y)
    x.isclose(x, equal_nan=True); x.addcdiv(x, y); x * y.abs().rsqrt()
    x.clamp(-1e4, 1e4).nan_to_num().long(); x.clamp(0, 255).nan_to_num().byte(); x.angle()
    F.logsigmoid(x); F.softplus(x); F.softplus(x).log(); F.softplus(x, 2, 5); F.softsign(x)
    F.silu(x); F.mish(x); F.gelu(x)
    F.gelu(x, approximate="tanh"); F.elu(x); F.selu(x); F.celu(x, 2); F.leaky_relu(x); F.relu6(x)
    F.glu(x)
    F.hardswish(x); F.hardsigmoid(x); F.hardtanh(x); F.hardshrink(x); F.softshrink(x)
    F.tanhshrink(x); F.threshold(x, 1, 2); F.prelu(x, y.new_full((1,), 0.25))
    x.softmax(1); x.log_softmax(1); F.softmin(x, 0); x.logsumexp(1); x.logcumsumexp(1)
    (x.softmax(1) + 1e-3).log(); x.masked_fill(m, -torch.inf).logsumexp(1)
    x.abs().mean(1); x.abs().mean(); x.abs().nansum(1); x.abs().nanmean(1); x.var(1); x.std(1)
    x.var(1, correction=0); x.var()
    x.norm(dim=1); x.norm(1, 1); x.norm(3, 1); x.norm(0, 1); x.norm(torch.inf, 1)
    x.norm(-torch.inf, 1); x.norm(); x.dist(y)
    F.normalize(x); F.cosine_similarity(x, y); F.pairwise_distance(x, y); x.renorm(2, 0, 1)
    F.layer_norm(x, [24]); F.rms_norm(x, [24]); F.group_norm(x.view(8, 4, 6), 2)
    F.instance_norm(x[None])
    F.batch_norm(x, x.new_zeros(24), x.new_ones(24)); F.batch_norm(x.t(), None, None, training=True)
    F.local_response_norm(x[None], 3)
    F.mse_loss(x, y, reduction="none"); F.l1_loss(x, y); F.smooth_l1_loss(x, y, reduction="none")
    F.huber_loss(x, y)
    F.cross_entropy(x, k[:, 0], reduction="none"); F.cross_entropy(x, k[:, 0], ignore_index=2)
    F.nll_loss(x.abs(), k[:, 0])
    F.binary_cross_entropy_with_logits(x, m.to(x.dtype), reduction="none")
    F.binary_cross_entropy(x.nan_to_num().sigmoid(), m.to(x.dtype), reduction="none")
    F.kl_div(x, y.abs(), reduction="none"); F.soft_margin_loss(x, y.sign(), reduction="none")
    F.max_pool1d(x, 3, 2, 1); F.max_pool1d(x, 5, ceil_mode=True)
    F.max_pool2d(x[None], 2, return_indices=True); F.max_pool2d(x[None], 3, 2, 1, 2, True)
    F.avg_pool1d(x.abs(), 3, 2, 1); F.avg_pool1d(x.abs(), 5, 5, 1, True)
    F.avg_pool2d(x[None].abs(), 3, 2, 1, True, False)
    F.adaptive_avg_pool1d(x.abs(), 5); F.adaptive_avg_pool2d(x[None].abs(), (3, 1))
    F.adaptive_max_pool1d(x, 4); F.lp_pool1d(x, 2, 2)
    F.pad(x, (2, 3), "reflect"); F.pad(x, (2, 3), "replicate"); F.pad(x, (2, 3), "circular")
    F.unfold(x[None, None], 2); x.unfold(1, 4, 3)
    F.interpolate(x[None], 17); F.interpolate(x[None], scale_factor=1.7)
    F.interpolate(x[None], 17, mode="nearest-exact"); F.interpolate(x[None].abs(), 17, mode="area")
    F.interpolate(x[None].abs(), 31, mode="linear")
    F.interpolate(x[None].abs(), scale_factor=1.7, mode="linear")
    F.interpolate(x[None].abs(), 31, mode="linear", align_corners=True)
    F.interpolate(image, (5, 31), mode="bilinear")
    F.interpolate(image, scale_factor=0.7, mode="bilinear")
    F.interpolate(image, (3, 7), mode="bilinear", antialias=True)
    F.interpolate(image, (5, 31), mode="bicubic")
    F.interpolate(image, (3, 7), mode="bicubic", antialias=True)
    F.interpolate(x[None, None], scale_factor=(1.3, 0.7))
    F.grid_sample(image, grid, align_corners=False)
    F.grid_sample(image, grid, "nearest", "reflection", True)
    x.abs() @ y.abs().t(); F.conv1d(x[None].abs(), y[:, :8, None].abs())
    torch.einsum("ij,ij->i", x.abs(), y.abs()); torch.addmm(x[:, :8], y.abs(), y.abs().t(), beta=0)
    torch.fake_quantize_per_tensor_affine(x, 0.5, 3, 0, 255)
""")

INTEGERS = listed("""
    x == 16777217; x & y; x | y; x ^ y; ~x; x << s; x >> s; x << 3; x >> 3; x >> 31; x & 255
    x ** (s % 4); 2 ** s.to(x.dtype); x ** 5
    3 ** s; x ** 0; x.clamp(-2, 2) ** (s * 9 - 9); x << s * 3; x >> s * 3; x >> 70; x[:2, :3].prod()
    x.sum((0, 1), True)
    x.int(); x.short(); x.byte(); x.char(); x.long(); x * 0.5; x.sum(1); x.cumsum(1); x.sum()
    x @ y.t(); x.abs().sqrt(); x.sigmoid()
    x.float().abs().mean(1); k[0].bincount(); F.one_hot(k, 6); m.sum(1); m.cumsum(1)
    m.int().argmax(1); m * x
""")

# PyTorch has no float16 kernel for these, or one that rounds coordinates.
WIDE = ("erfcx", "log_ndtr", "antialias", "grid_sample")
CASES = {
    torch.float32: ANY + FLOATS,
    torch.float16: [case for case in ANY + FLOATS if not any(name in case for name in WIDE)],
    torch.int64: ANY + INTEGERS,
    torch.int32: ANY + INTEGERS,
}


class Expressions(torch.nn.Module):
    """Returns what each expression gives, by its number and its place among its results."""

    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, x, y, k, m, s):
        names = {"torch": torch, "F": F, "x": x, "y": y, "k": k, "m": m, "s": s}
        if any("image" in case for case in self.cases):
            names["image"] = x[None, None].abs()
            names["grid"] = y.nan_to_num().clamp(-3, 3).view(1, 8, 12, 2)
        results = {}
        for number, case in enumerate(self.cases):
            result = eval(case, names)
            for place, part in enumerate(result if isinstance(result, tuple) else [result]):
                results[f"case_{number}_{place}"] = part
        return results


def inputs(dtype, x, y, rng):
    shape = (8, 24)
    x, y = (torch.tensor(np.resize(values, shape)).to(dtype) for values in (x, y))
    indices, shifts = (torch.from_numpy(rng.integers(top, size=shape)) for top in (6, 31))
    mask = torch.from_numpy(rng.random(shape) < 0.4)
    mask[0] = True
    return (
        x,
        y if dtype.is_floating_point else y.where(y.abs() > 1, 3),
        indices,
        mask,
        shifts.to(dtype if not dtype.is_floating_point else torch.int32),
    )


def mild(dtype):
    """Return a sample that shows no fault."""
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0.1, 0.9, (2, 192)) * (1 if dtype.is_floating_point else 5)
    return inputs(dtype, x, y, rng)


def extreme(dtype):
    """Yield a name and inputs: values of each scale, edge values, ties, and infinities."""
    rng = np.random.default_rng(1)
    if not dtype.is_floating_point:
        top = torch.iinfo(dtype).max
        for limit in 9, 2**15, 2**25, 2**31 - 1, top:
            yield f"up to {limit}", inputs(dtype, *rng.integers(-limit, limit, (2, 192)), rng)
        edges = [0, 1, -1, 7, -7, 60, 2**24, 2**24 + 1, top, top - 1, -top, 2**31 - 1]
        yield "edges", inputs(dtype, *rng.choice(edges, (2, 192)), rng)
        return
    top = torch.finfo(dtype).max
    for scale in (1e-10, 1e-4, 1, 30, 1e3, 1e9) if top > 1e5 else (1e-3, 1, 10, 200, 1e4):
        yield f"scale {scale}", inputs(dtype, *rng.normal(0, scale, (2, 192)), rng)
    yield "offset", inputs(dtype, *rng.normal(300, 1, (2, 192)), rng)
    edges = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 7, 20, -20, 88, 100, -100]
    yield "edges", inputs(dtype, *rng.choice(edges, (2, 192)), rng)
    yield "zeros", inputs(dtype, 0.0, 0.0, rng)
    yield "huge", inputs(dtype, *rng.choice([top / 2, -top / 2, top**0.6, 1, -1, 3], (2, 192)), rng)
    for odd in -np.inf, np.inf, np.nan:
        yield str(odd), inputs(dtype, *rng.choice([odd, *edges], (2, 192)), rng)
