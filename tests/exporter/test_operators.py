"""PyTorch's operators are exported on mild samples, and then run where translations go wrong."""

import numpy as np
import onnxruntime
import pytest
import torch

import netwright as nw
from netwright.errors import ExportError
from tests.exporter import operators

pytestmark = pytest.mark.usefixtures("no_costs")

# A variance is kept in the tensor's own dtype, as the manual says.
SQUARES = ("std", "group_norm", "instance_norm", "training=True")


def differences(cases, dtype, path, **options):
    """Yield the results that are not PyTorch's, in this dtype or in a wider one."""
    module = operators.Expressions(cases)
    nw.export(module, path, samples=[operators.mild(dtype)], **{"dynamic_shapes": {}} | options)
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    tolerance = (1e-2, 4e-3) if dtype == torch.float16 else (2e-3, 1e-4)
    for kind, batch in operators.extreme(dtype):
        feeds = {name: tensor.numpy() for name, tensor in zip("xykms", batch, strict=True)}
        expected = module(*batch)
        wider = [
            module(*(t.to(wide) if t.is_floating_point() else t for t in batch))
            for wide in {torch.promote_types(dtype, torch.float32), torch.float64}
        ]
        for name, actual in zip(names, session.run(None, feeds), strict=True):
            case = cases[int(name.split("_")[1])]
            wanted = expected[name].numpy()
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), case
            is_right = actual == wanted
            if wanted.dtype.kind == "f":
                if kind == "nan":
                    is_right |= np.isnan(wanted) & np.isnan(actual)
                else:  # what overflows may do so in another way
                    is_right |= np.isnan(wanted) | (np.isinf(wanted) & np.isnan(actual))
                for reference in wanted, *(results[name].numpy() for results in wider):
                    is_right |= np.isclose(actual.astype(float), reference, *tolerance)
            is_limit = kind == "huge" and any(word in case for word in SQUARES)
            is_limit |= kind == "nan" and "return_indices" in case and name.endswith("1")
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
    cases += ["x.amax(1)", "F.max_pool1d(x, 3)", "x // 0.1"]
    assert list(differences(cases, torch.float16, tmp_path / "model.onnx")) == []


def test_repeated_indices_lose_no_update_on_several_threads(tmp_path):
    class Messages(torch.nn.Module):
        def forward(self, rows, targets):
            return rows.new_zeros(3, 64).index_add(0, targets, rows)

    path = tmp_path / "model.onnx"
    nw.export(Messages(), path, samples=[(torch.ones(4, 64), torch.arange(4) % 3)])
    assert "ScatterND" not in {node.op_type for node in nw.Net.load(path).ir.graph}, "it races"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4
    feeds = {"rows": np.ones((50_000, 64), np.float32), "targets": np.arange(50_000) % 2}
    [totals] = onnxruntime.InferenceSession(path, options).run(None, feeds)
    assert (totals.T == [25_000, 25_000, 0]).all()


def test_pooling_that_keeps_a_nan_still_computes_in_integers(tmp_path):
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(64, 64, 3))
    samples = [torch.randn(2, 32, 24, 24)]
    source = tmp_path / "float.onnx"
    assert "AveragePool" in nw.export(model, source, samples=samples).operators
    report = nw.export(source, tmp_path / "fast.onnx", samples=samples, bits=8, optimize="speed")
    assert (report.operators["QLinearConv"], report.operators["QuantizeLinear"]) == (2, 1)
    assert "AveragePool" not in report.operators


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
