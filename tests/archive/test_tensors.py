"""Tensors keep their values, layout and sharing, and the file is a safetensors file."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import netwright as nw
from netwright.archive._internal import Snapshot
from netwright.archive._types import _torch as _torch_types
from netwright.errors import ArchiveError
from tests.compare import assert_same
from tests.processes import finish

DTYPES = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str)


@pytest.mark.parametrize("dtype", [d for d in DTYPES if ".q" not in str(d)], ids=str)
@pytest.mark.filterwarnings("ignore:ComplexHalf support")
def test_every_dtype(round_trip, path, dtype):
    raw = torch.randint(2 if dtype is torch.bool else 256, (3, 32), dtype=torch.uint8)
    loaded = round_trip({"x": raw.view(dtype), "dtype": dtype})
    assert loaded["x"].dtype is loaded["dtype"] is dtype
    assert torch.equal(loaded["x"].view(torch.uint8), raw)
    assert nw.load(path, framework="numpy")["x"].tobytes() == raw.numpy().tobytes()
    assert list(safetensors.torch.load_file(path)) == ["x"]


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.filterwarnings("ignore:Sparse (CSR tensor support|invariant checks)")
def test_kinds_of_tensor(round_trip, mmap):
    matrix = torch.randn(4, 6).relu()
    strided = {
        "scalar": torch.tensor(1.5),
        "empty": torch.empty(0, 3),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "pointwise": torch.randn(2, 3, 1, 1).to(memory_format=torch.channels_last),
        "transposed": torch.randn(3, 4, dtype=torch.complex128).T,
        "expanded": torch.randn(3, 1).expand(3, 4),
        "windows": torch.arange(9.0).unfold(0, 4, 1),
        "parameter": nn.Parameter(torch.randn(3)),
        "frozen": nn.Parameter(torch.randn(3), requires_grad=False),
        "leaf": torch.randn(3, requires_grad=True),
    }
    state = strided | {
        "conjugated": torch.randn(3, dtype=torch.complex64).conj(),
        "negated": torch.randn(3, dtype=torch.complex64).conj().imag,
        "sparse": [matrix.to_sparse(), matrix.to_sparse_csr(), matrix.to_sparse_bsc((2, 2))],
        "repeats": torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,)),
        "others": [torch.Size([2, 3]), torch.device("cuda:1"), torch.channels_last],
        "version": torch.__version__,
    }
    loaded = round_trip(state, mmap=mmap)
    assert_same(loaded, state)
    assert {k: loaded[k].stride() for k in strided} == {k: v.stride() for k, v in strided.items()}
    assert (loaded["sparse"][0].is_coalesced(), loaded["repeats"].is_coalesced()) == (True, False)
    assert all(loaded[name].data_ptr() % 16 == 0 for name in strided)


@pytest.mark.filterwarnings("ignore:Sparse (CSR tensor support|invariant checks)")
def test_a_sparse_tensor_that_saves_also_loads(round_trip, path):
    unsorted = torch.sparse_csr_tensor([0, 2, 4], [1, 0, 2, 1], [1.0, 2.0, 3.0, 4.0], (2, 3))
    for tensor in unsorted, unsorted.t():  # as a product of two such tensors is
        assert torch.equal(round_trip(tensor).to_dense(), tensor.to_dense())
    assert round_trip(unsorted).col_indices().tolist() == [1, 0, 2, 1]
    unsorted.col_indices()[2] = 3
    with pytest.raises(ArchiveError, match="cannot be saved: its indices are invalid"):
        nw.save(unsorted, path)


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_quantized_meta_attributes_and_generators(round_trip):
    generator, tagged = torch.Generator().manual_seed(3), nn.Parameter(torch.ones(2))
    tagged.me = tagged
    scales, zeros = torch.tensor([0.1, 0.2]), torch.tensor([1, 2])
    quantized = [
        torch.quantize_per_tensor(torch.randn(5), 0.1, 3, torch.quint8),
        torch.quantize_per_channel(torch.randn(2, 3), scales, zeros, 0, torch.qint8),
    ]
    loaded = round_trip([generator, tagged, torch.empty(9, 9, device="meta"), *quantized])
    assert torch.equal(torch.rand(3, generator=loaded[0]), torch.rand(3, generator=generator))
    assert loaded[1].me is loaded[1]
    assert (loaded[2].is_meta, loaded[2].shape) == (True, (9, 9))
    assert [t.dequantize().tolist() for t in loaded[3:]] == [
        t.dequantize().tolist() for t in quantized
    ]


SLICES = st.builds(slice, st.integers(0, 3), st.integers(3, 6), st.integers(1, 3))
VIEWS = st.tuples(SLICES, SLICES, st.sampled_from(["plain", "T", "conj", "numpy", "real"]))


@given(recipes=st.lists(VIEWS, min_size=1, max_size=4))
def test_a_write_through_one_view_shows_in_the_same_others(tmp_path_factory, recipes):
    base, path = torch.randn(6, 6, dtype=torch.complex64), tmp_path_factory.getbasetemp() / "views"
    makers = {"plain": lambda t: t, "T": torch.t, "conj": torch.conj, "real": torch.real}
    views = [makers.get(how, torch.Tensor.numpy)(base[rows, cols]) for rows, cols, how in recipes]
    nw.save(views, path)
    loaded = nw.load(path)
    for index in range(len(views)):
        assert_same(loaded, views)
        for group in (views, loaded):
            group[index][...] = index + 1
    assert_same(loaded, views)


def test_shared_memory_is_stored_once_and_slices_stay_small(round_trip, path):
    weight, huge = torch.randn(500, 500), torch.randn(2000, 2000)
    state = {
        "row": weight[3],
        "weight": weight,
        "tied": weight.detach(),
        "slices": [huge[:2], huge[2:4], huge[-1], huge[4:-1, 0], huge[4:-1, 1]],
        "broadcast": torch.ones(1).expand(10**6, 10**6),
    }
    loaded = round_trip(state)
    assert path.stat().st_size < weight.nbytes + 70_000
    assert loaded["tied"].data_ptr() == loaded["weight"].data_ptr()
    assert loaded["row"].data_ptr() == loaded["weight"][3].data_ptr()
    assert loaded["broadcast"].shape == (10**6, 10**6)
    assert_same(loaded["slices"], state["slices"])


def test_saving_and_loading_leave_tensors_resizable(round_trip):
    tensor = torch.ones(3)
    assert [t.resize_(50).numel() for t in (round_trip(tensor), tensor)] == [50, 50]


def subclasses(module, base):
    return [c for c in vars(module).values() if inspect.isclass(c) and issubclass(c, base)]


OPTIMIZERS = [
    c for c in subclasses(torch.optim, torch.optim.Optimizer) if c.__name__ != "Optimizer"
]


@pytest.mark.parametrize("kind", OPTIMIZERS, ids=lambda kind: kind.__name__)
def test_every_optimizer(round_trip, kind):
    layer = nn.Embedding(5, 3, sparse=kind is torch.optim.SparseAdam)
    optimizer = kind(layer.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := layer(torch.tensor([1, 2])).pow(4).sum()).backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
    assert_same(round_trip(optimizer.state_dict()), optimizer.state_dict())


def test_every_scheduler_and_the_scaler(round_trip):
    module, optimizer = torch.optim.lr_scheduler, torch.optim.SGD([nn.Parameter(torch.ones(1))])
    arguments = {
        "LambdaLR": [lambda step: 1],
        "MultiplicativeLR": [lambda step: 1],
        "MultiStepLR": [[1, 2]],
        "CyclicLR": [0.1, 0.2],
        "OneCycleLR": [0.1, 10],
        "SequentialLR": [[module.ConstantLR(optimizer), module.StepLR(optimizer, 1)], [1]],
        "ReduceLROnPlateau": [],
    }
    states = [torch.amp.GradScaler("cpu").state_dict()]
    for name in set(module.__all__) - {"LRScheduler", "ChainedScheduler"}:
        states.append(getattr(module, name)(optimizer, *arguments.get(name, [1])).state_dict())
    states.append(module.ChainedScheduler([module.StepLR(optimizer, 1)]).state_dict())
    states.append(torch.optim.swa_utils.SWALR(optimizer, 0.1).state_dict())
    assert_same(round_trip(states), states)


def test_the_official_library_reads_a_state_dict_and_we_read_its_files(round_trip, path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    state = model.to(memory_format=torch.channels_last).state_dict()
    assert round_trip(state)._metadata == state._metadata
    torch.testing.assert_close(safetensors.torch.load_file(path), dict(state), rtol=0, atol=0)
    plain = {"a": torch.ones(3, dtype=torch.uint8), "b": torch.randn(2).bfloat16()}
    plain["c"] = torch.ones(2, 2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    safetensors.torch.save_file(plain, path, {"by": "them"})
    assert_same(dict(sorted(nw.load(path).items())), plain)


def test_transformers_opens_a_model_with_tied_weights(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2))
    model.config.save_pretrained(tmp_path)
    nw.save(model.state_dict(), tmp_path / "model.safetensors")
    assert_same(GPT2LMHeadModel.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_the_safetensors_library_fills_tied_weights_from_their_first_name(path):
    saved, loaded = (nn.Sequential(*[nn.Linear(2, 2)] * 2) for _ in range(2))
    nw.save(saved.state_dict(), path)
    assert safetensors.torch.load_file(path).keys() == {"0.weight", "0.bias"}
    safetensors.torch.load_model(loaded, path)
    assert_same(loaded.state_dict(), saved.state_dict())


def test_names_that_clash_stay_apart(round_trip, path):
    a, b, c, d = torch.arange(4.0).unbind()
    state = {"a": {"b": a}, "a.b": b, "__metadata__": c, "a.b~2": d, "\ud800": a + 9}
    assert_same(round_trip(state), state)
    official = safetensors.torch.load_file(path)
    assert (len(official), official["a.b"]) == (5, b)


def test_a_large_table_spills_and_the_library_still_opens_the_file(round_trip, path):
    state = {"texts": [f"{n:4000}" for n in range(27_000)], "w": torch.ones(2)}
    assert round_trip(state)["texts"] == state["texts"]
    assert safetensors.torch.load_file(path)["netwright.table"].numel() > 10**8


def test_devices(round_trip, path):
    assert round_trip({"w": torch.ones(2)}, device=torch.device("meta"))["w"].is_meta
    with pytest.raises(ArchiveError, match=r'state\["w"\].*cuda:99.*device=.cpu'):
        nw.load(path, device="cuda:99")


def test_on_a_device_only_views_of_one_buffer_share_memory(round_trip, monkeypatch):
    """Two storages at overlapping addresses stand for MPS's, whose pointers are only handles."""
    monkeypatch.setattr(_torch_types, "_is_on_host", lambda _: False)
    memory = np.arange(100, dtype="f")
    first, second = torch.from_numpy(memory[:60]), torch.from_numpy(memory[4:]).reshape(8, 12)
    state = [first, first[50:], second.T, second[2:5, ::2]]
    loaded = round_trip(state)
    assert_same(loaded, state)
    storages = [tensor.untyped_storage().data_ptr() for tensor in loaded]
    assert storages[0] == storages[1] != storages[2] == storages[3]


def test_a_write_in_another_thread_waits_for_the_callers_stream(path, monkeypatch):
    tensor = torch.zeros(4)
    monkeypatch.setattr(_torch_types, "_is_on_host", lambda _: False)
    with monkeypatch.context() as patch:
        stream = SimpleNamespace(synchronize=lambda: tensor.fill_(1))  # a kernel still queued
        patch.setattr(_torch_types, "_stream_of", lambda _: stream)
        snapshot = Snapshot(tensor)
    with ThreadPoolExecutor() as thread:
        thread.submit(snapshot.write, str(path)).result()
    assert nw.load(path).tolist() == [1] * 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensors_and_generators(round_trip, path):
    weight, generator = torch.randn(8, 8, device="cuda"), torch.Generator("cuda").manual_seed(1)
    loaded = round_trip([weight.T, weight[2], generator])
    torch.testing.assert_close(loaded[:2], [weight.T, weight[2]], rtol=0, atol=0)
    assert loaded[1].data_ptr() == loaded[0].T[2].data_ptr()
    assert torch.equal(loaded[2].get_state(), generator.get_state())


def test_numpy_needs_no_torch(path):
    state = {"w": torch.ones(2).bfloat16(), "size": torch.Size([2]), "s": torch.eye(2).to_sparse()}
    nw.save(state | {"g": torch.Generator(), "dtype": torch.float16}, path)
    code = (
        "import sys, netwright as nw; s = nw.load(sys.argv[1], framework='numpy');"
        "print(s['w'].dtype, s['size'], s['s']['shape'], s['dtype'], 'torch' in sys.modules)"
    )
    printed = finish("-c", code, path, preload="base")
    assert printed == "bfloat16 (2,) [2, 2] float16 False\n"


def test_a_mapped_file_can_be_changed_and_saved_over(round_trip, path):
    loaded = round_trip({"w": torch.zeros(5000), "a": np.zeros(5000)}, mmap=True)
    loaded["w"][0] = loaded["a"][0] = 1
    assert nw.load(path)["w"][0] == 0
    nw.save(loaded, path)
    assert_same(nw.load(path), loaded)
