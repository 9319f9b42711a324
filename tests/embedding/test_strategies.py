"""Every strategy gives the defined sum, bit for bit."""

import os
import sys

import pytest
import torch

import netwright as nw
from netwright.embedding._gradient import triton_works
from tests.embedding.reference import COUNTS, SPREADS, defined_sum, make_ids
from tests.processes import run

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def gradient(layer, upstream, *inputs):
    layer.zero_grad()
    layer(*inputs).backward(upstream)
    return layer.weight.grad


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize("count", COUNTS)
def test_every_count_and_thread_count(count, spread):
    ids, upstream = make_ids(spread, count, 2500), torch.randn(count, 70)
    expected = defined_sum(upstream, ids, 2500)
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        for strategy in ("direct", "sorted"):
            for sparse in (False, True):
                layer = nw.Embedding(2500, 70, sparse=sparse, strategy=strategy)
                assert torch.equal(gradient(layer, upstream, ids).to_dense(), expected)
        assert torch.get_num_threads() == threads


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 16, 131])
def test_every_dtype(dtype, width):
    ids, upstream = make_ids("zipf", 5000, 40).int(), torch.randn(width, 5000).to(dtype).T
    layer = nw.Embedding(40, width, dtype=dtype)
    assert torch.equal(gradient(layer, upstream, ids), defined_sum(upstream, ids, 40))


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_every_16_bit_value_is_read_and_rounded_as_in_pytorch(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 64)
    ids = torch.arange(len(every)).repeat(2)
    layer = nw.Embedding(*every.shape, dtype=dtype)
    for other in every * 0, every, every.roll(1), every.roll(2**10 * 11), every.roll(-12_345):
        actual = gradient(layer, torch.cat([every, other]), ids)
        expected = (every.float() + other.float()).to(dtype)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.soak
def test_float16_on_a_processor_without_instructions_for_it():
    code = (
        "import torch, tests.embedding.test_strategies as tests\n"
        "tests.test_every_16_bit_value_is_read_and_rounded_as_in_pytorch(torch.float16)"
    )
    run("-c", code, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, preload=None)


def test_bfloat16_counts_past_256():
    layer = nw.Embedding(1, 1, dtype=torch.bfloat16)
    layer(torch.zeros(4096, dtype=torch.long)).sum().backward()
    assert layer.weight.grad.item() == 4096


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags(mode):
    ids, upstream = make_ids("zipf", 3000, 9).view(1000, 3), torch.randn(1000, 20)
    factors = torch.randn(1000, 3) if mode == "sum" else None
    each = upstream.repeat_interleave(3, 0)
    each = each * factors.view(-1, 1) if mode == "sum" else each / torch.tensor([3.0])
    for strategy in ("direct", "sorted"):
        layer = nw.EmbeddingBag(9, 20, mode=mode, strategy=strategy)
        actual = gradient(layer, upstream, ids, None, factors)
        assert torch.equal(actual, defined_sum(each, ids.view(-1), 9))


def test_a_table_past_2_to_the_31_elements():
    rows = 2**25 + 8  # its pages are never touched, so it takes no memory
    table = torch.empty(rows, 64, dtype=torch.bfloat16)
    table[-1] = 1
    layer = nw.Embedding.from_pretrained(table, freeze=False, sparse=True)
    layer(torch.tensor([rows - 1, rows - 1], dtype=torch.int32)).sum().backward()
    nw.embedding.SparseAdagrad(layer.parameters(), lr=0.5, rowwise=True).step()
    assert table[-1].tolist() == [0.5] * 64


def test_a_sparse_gradient_that_is_still_viewed_is_not_recycled():
    layer = nw.Embedding(10, 8, sparse=True)
    kept = gradient(layer, torch.ones(2, 8), torch.tensor([1, 2])).values()[1]
    for _ in range(3):
        gradient(layer, torch.zeros(2, 8), torch.tensor([1, 2]))
    assert kept.eq(1).all()


def test_a_gradient_that_is_still_viewed_is_not_recycled():
    layer, ids = nw.Embedding(20_000, 256), torch.arange(5)
    kept = gradient(layer, torch.ones(5, 256), ids)[:5]
    gradient(layer, torch.ones(5, 256), ids).fill_(9)
    assert gradient(layer, torch.ones(1, 256), torch.tensor([7])).sum() == 256
    assert kept.eq(1).all()


def test_kernels_run_in_a_forked_worker():
    layer, ids = nw.Embedding(5000, 64), torch.arange(5000)

    def total(_=None):
        return gradient(layer, torch.ones(5000, 64), ids).numpy().sum()

    upstream = torch.ones(5000, 64)
    gradient(layer, upstream, ids)
    assert list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=total)) == [320_000]


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
@pytest.mark.parametrize(
    "check",
    [
        "interpreted",
        pytest.param("compiled", marks=pytest.mark.soak),
        pytest.param("soak", marks=pytest.mark.soak),
    ],
)
def test_triton(check):
    environment = os.environ | {"TRITON_INTERPRET": str(int(check != "compiled"))}
    run("-m", "tests.embedding.triton_checks", check, env=environment, preload=None)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
def test_triton_without_a_c_compiler_is_a_warning(monkeypatch, tmp_path):
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    (tmp_path / "libcuda.so.1").touch()
    for name in "PATH", "TRITON_CACHE_DIR", "TRITON_LIBCUDA_PATH":
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(CudaDriver, "is_active", staticmethod(lambda: True))  # as with a GPU
    monkeypatch.setattr(triton.runtime, "driver", type(triton.runtime.driver)())
    with pytest.warns(UserWarning, match="PyTorch's CUDA kernels.*find C compiler"):
        assert not triton_works.__wrapped__()
