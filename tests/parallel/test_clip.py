"""`clip_grad_norm_` agrees with PyTorch's, and has the same bits however values are split."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import netwright as nw


def holding(gradients):
    parameters = [torch.zeros(g.shape, dtype=g.dtype, requires_grad=True) for g in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.clone()
    return parameters


@pytest.mark.parametrize("norm_type", [1, 2, 3.5, math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("max_norm", [0.5, 1e9])
def test_it_clips_as_pytorch_does(norm_type, dtype, max_norm):
    torch.manual_seed(0)
    gradients = [torch.randn(shape, dtype=dtype) for shape in [(300, 301), (7,), (), (0, 3)]]
    gradients[0] = gradients[0].T
    wide = torch.complex128 if dtype.is_complex else torch.float64
    ours, theirs = holding(gradients), holding([g.to(wide) for g in gradients[:3]])
    norm = nw.clip_grad_norm_(ours, max_norm, norm_type)
    expected = torch.nn.utils.clip_grad_norm_(theirs, max_norm, norm_type)
    assert norm.item() == pytest.approx(expected.item(), rel=1e-10 if dtype is wide else 2e-7)
    torch.testing.assert_close([p.grad for p in ours[:3]], [p.grad.to(dtype) for p in theirs])


@given(st.lists(st.integers(0, 200_000), max_size=5), st.sampled_from([1e-30, 1.0, 1e30]))
def test_any_split_or_order_gives_the_same_bits(cuts, scale):
    generator = torch.Generator().manual_seed(len(cuts))
    values = torch.randn(200_000, generator=generator, dtype=torch.float64) ** 5 * scale
    parts = values.flip(0).tensor_split(sorted(cuts))
    norm = nw.clip_grad_norm_(holding(parts), 1.0)
    assert norm == nw.clip_grad_norm_(holding([values]), 1.0)
    assert norm.item() == pytest.approx(values.norm().item(), rel=1e-8)


def test_a_sparse_gradient_with_repeated_rows_is_clipped_as_its_dense_form():
    table = torch.nn.Embedding(9, 4, sparse=True)
    (table(torch.tensor([7, 2, 7])) * torch.randn(3, 4)).sum().backward()
    (dense,) = holding([table.weight.grad.to_dense()])
    assert nw.clip_grad_norm_(table.weight, 0.1) == nw.clip_grad_norm_(dense, 0.1)
    assert table.weight.grad.to_dense().equal(dense.grad)


@pytest.mark.parametrize("value", [0.0, math.inf, math.nan])
def test_zero_and_non_finite_norms(value):
    parameters = holding([torch.tensor([0.0, -value]), torch.zeros(3)])
    if value:
        with pytest.raises(RuntimeError, match="non-finite"):
            nw.clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True)
    torch.testing.assert_close(nw.clip_grad_norm_(parameters, 1).item(), value, equal_nan=True)
    assert nw.clip_grad_norm_([], 1.0) == 0
