"""PyTorch's operators are exported on mild samples, and then run where translations go wrong."""

import numpy as np
import onnxruntime
import pytest
import torch

import netwright as nw
from netwright.errors import ExportError
from tests.exporter import operators

# A variance is kept in the tensor's own dtype, as the manual says.
SQUARES = ("std", "group_norm", "instance_norm", "training=True")


def differences(cases, dtype, path, **options):
    """Yield the results that are neither PyTorch's in this dtype, nor its exact ones."""
    module = operators.Expressions(cases)
    nw.export(module, path, samples=[operators.mild(dtype)], **{"dynamic_shapes": {}} | options)
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    tolerance = (1e-2, 4e-3) if dtype == torch.float16 else (2e-3, 1e-4)
    for kind, batch in operators.extreme(dtype):
        feeds = {name: tensor.numpy() for name, tensor in zip("xykms", batch, strict=True)}
        expected = module(*batch)
        exact = module(*(t.double() if t.is_floating_point() else t for t in batch))
        for name, actual in zip(names, session.run(None, feeds), strict=True):
            case = cases[int(name.split("_")[1])]
            wanted = expected[name].numpy()
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), case
            is_right = actual == wanted
            if wanted.dtype.kind == "f":
                is_right |= np.isnan(wanted) | (np.isinf(wanted) & np.isnan(actual))
                for reference in wanted, exact[name].numpy():
                    is_right |= np.isclose(actual.astype(float), reference, *tolerance)
            is_limit = kind in ("huge", "offset") and any(word in case for word in SQUARES)
            if not is_right.all() and not is_limit:
                yield f"{case} at {kind}: {actual[~is_right][0]}, not {wanted[~is_right][0]}"


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        torch.int64,
        pytest.param(torch.float16, marks=pytest.mark.soak),
        pytest.param(torch.int32, marks=pytest.mark.soak),
    ],
    ids=str,
)
def test_operators_are_right_at_values_that_no_sample_held(tmp_path, dtype):
    assert list(differences(operators.CASES[dtype], dtype, tmp_path / "model.onnx")) == []


def test_float16_is_widened_where_its_kernel_overflows(tmp_path):
    cases = ["F.logsigmoid(x)", "x.logsumexp(1)", "x.scatter_add(1, k, y)", "x.logaddexp(y)"]
    assert list(differences(cases, torch.float16, tmp_path / "model.onnx")) == []


@pytest.mark.soak
def test_our_translations_take_dynamic_axes(tmp_path):
    cases = ["x.logcumsumexp(1)", "x.diagonal(1)", "x.scatter_reduce(1, k, y, 'mean')", "k.sum(1)"]
    shapes = {name: {0: "rows", 1: "columns"} for name in "xykms"}
    assert list(differences(cases, torch.float32, tmp_path / "m.onnx", dynamic_shapes=shapes)) == []


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("F.cross_entropy(x, k[:, 0], label_smoothing=0.001)", "label_smoothing"),
        ("F.avg_pool2d(x[None], 2, divisor_override=3)", "divisor_override"),
        ("x.multinomial(3)", "without replacement"),
        ("k.prod()", "product of over 64 integers"),
        ("x.cummax(1)", "No ONNX function.*cummax"),
    ],
)
def test_an_operator_without_a_right_translation_is_refused(tmp_path, case, cause):
    with pytest.raises(ExportError, match=cause):
        list(differences([case], torch.float32, tmp_path / "model.onnx"))
