"""Small models with real-sized weights, and their error as stock ONNX Runtime shows it."""

import numpy as np
import onnx

import netwright as nw
from tests.graph.models import proto
from tests.operator_cases import run


def normal(*shape, seed=0, dtype=np.float32):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) / 8).astype(dtype)


def with_weights(text, weights, **options):
    model = proto(text, **options)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    return model


def mlp(dtype="float", **options):
    kind = {"float": np.float32, "float16": np.float16}[dtype]
    text = f"""g ({dtype}[N,64] x) => ({dtype}[N,48] y) {{
        a = MatMul(x, first)
        b = Tanh(a)
        c = Gemm<transB = 1>(b, second, bias)
        y = MatMul(c, third)
    }}"""
    shapes = {"first": (64, 128), "second": (96, 128), "bias": (96,), "third": (96, 48)}
    return with_weights(text, {n: normal(*s, dtype=kind) for n, s in shapes.items()}, **options)


def batches(count=16, seed=0, dtype=np.float32):
    """Inputs whose features are correlated, as real ones are."""
    mix = normal(12, 64) * 4
    return [
        {
            "x": (normal(32, 12, seed=100 * seed + n) * 8 @ mix + normal(32, 64, seed=n)).astype(
                dtype
            )
        }
        for n in range(count)
    ]


def export(model, folder, **options):
    return nw.export(nw.Net(model), path := folder / "a.onnx", **options), path


def error(original, path, samples):
    written = onnx.load(path)
    onnx.checker.check_model(written, full_check=True)
    assert {node.domain for node in written.graph.node} <= {""}
    pairs = [(run(original, batch), run(written, batch)) for batch in samples]
    errors = []
    for name in pairs[0][0]:
        a, b = (np.concatenate([p[n][name].ravel() for p in pairs]).astype(float) for n in (0, 1))
        errors.append(np.linalg.norm(a - b) / np.linalg.norm(a))
    return max(errors)
