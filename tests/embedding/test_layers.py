"""The layers stand in for PyTorch's."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import netwright as nw

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")


def with_twin(theirs):
    ours = copy.deepcopy(theirs)
    assert nw.embedding.swap(ours)
    return ours, theirs


def outcome(layer, *inputs):
    inputs = [copy.deepcopy(value) for value in inputs]
    out = layer(*inputs)
    out.backward(torch.arange(out.numel(), dtype=out.dtype).sin().view(out.shape))
    of_inputs = [value.grad for value in inputs if value is not None]
    return out, layer.weight, layer.weight.grad.to_dense(), of_inputs


@pytest.mark.parametrize(
    "options",
    [{}, {"padding_idx": -2}, {"max_norm": 1.0}, {"scale_grad_by_freq": True}, {"sparse": True}],
    ids=str,
)
@pytest.mark.parametrize("shape", [(), (0, 3), (40,), (5, 3, 4)], ids=str)
def test_embedding(options, shape):
    ours, theirs = with_twin(nn.Embedding(7, 19, **options))
    ids = torch.randint(7, (*shape, 2))[..., 0]
    exact = {} if "scale_grad_by_freq" in options or "sparse" in options else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(outcome(ours, ids), outcome(theirs, ids), **exact)
    assert not ours.sparse or ours.weight.grad.is_coalesced()


@given(
    st.sampled_from(["sum", "weighted", "mean", "max"]),
    st.lists(st.lists(st.integers(0, 5), max_size=5), min_size=1, max_size=5),
    st.sampled_from([None, 2]),
    st.sampled_from([torch.int32, torch.int64]),
    st.booleans(),
    st.booleans(),
)
def test_bag(mode, bags, padding, dtype, with_last, sparse):
    options = {"padding_idx": padding, "include_last_offset": with_last}
    options |= {"mode": mode.replace("weighted", "sum"), "sparse": sparse and mode != "max"}
    ours, theirs = with_twin(nn.EmbeddingBag(6, 5, **options))
    ids = torch.tensor([index for bag in bags for index in bag], dtype=dtype)
    offsets = torch.tensor([0, *map(len, bags)]).cumsum(0).to(dtype)[: len(bags) + with_last]
    factors = torch.randn(len(ids), requires_grad=True) if mode == "weighted" else None
    torch.testing.assert_close(*(outcome(layer, ids, offsets, factors) for layer in (ours, theirs)))


@pytest.mark.parametrize("kind", [nw.Embedding, nw.EmbeddingBag])
@pytest.mark.parametrize("learns", [True, False])
@pytest.mark.parametrize("padding", [4, -5, 9])
def test_a_padding_idx_outside_the_table_is_refused(kind, learns, padding):
    layer = kind(4, 3).requires_grad_(learns)
    layer.padding_idx = padding
    with pytest.raises(nw.NetwrightError, match=f"padding_idx={padding}"):
        layer(torch.tensor([[0, 1]]))


def test_a_bag_scales_by_each_ids_own_frequency():
    bag = nw.EmbeddingBag(4, 1, mode="sum", scale_grad_by_freq=True)
    bag(torch.tensor([[3, 3, 1], [3, 3, 0]])).sum().backward()
    assert bag.weight.grad.view(-1).tolist() == [1, 1, 0, 1]


@pytest.mark.parametrize("kind", [nw.Embedding, nw.EmbeddingBag])
@pytest.mark.parametrize("max_norm", [None, 0.1])
@pytest.mark.parametrize("bad", [-1, 4])
def test_an_id_out_of_range_raises_before_any_write(kind, max_norm, bad):
    layer = kind(4, 3, max_norm=max_norm)
    before = layer.weight.clone()
    with pytest.raises((IndexError, RuntimeError)):
        layer(torch.tensor([[0, bad]]))
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("learns", [True, False])
@pytest.mark.parametrize(
    ("offsets", "with_last"),
    [
        ([0, 3, 1], False),
        ([1, 3], False),
        ([0, -1], False),
        ([0, 6], False),
        ([], False),
        ([], True),
        ([2], True),
        ([0, 4, 2], True),
        ([0, 2, 9], True),
    ],
    ids=str,
)
def test_bad_offsets_are_refused(offsets, with_last, learns, dtype):
    layer = nw.EmbeddingBag(5, 3, include_last_offset=with_last, dtype=dtype)
    with pytest.raises(nw.NetwrightError, match="offsets"):
        layer.requires_grad_(learns)(torch.arange(5), torch.tensor(offsets, dtype=torch.long))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_call_has_one_result_however_it_is_run(mode, dtype):
    layer = nw.EmbeddingBag(9, 20, mode=mode, include_last_offset=True, dtype=dtype)
    inputs = torch.tensor([3, 1, 4, 1, 5, 8, 2]), torch.tensor([0, 3, 3, 5])  # two ids in no bag
    expected = nn.functional.embedding_bag(inputs[0][:5], layer.weight, inputs[1][:3], mode=mode)
    for result in (
        layer(*inputs),
        torch.no_grad()(layer)(*inputs),
        torch.inference_mode()(layer)(*inputs),
        torch.jit.script(layer)(*inputs),
        torch.autograd.forward_ad.dual_level()(layer)(*inputs),
    ):
        assert torch.equal(result, expected)


@pytest.mark.parametrize("upstream", [torch.sgn, torch.sum, lambda out: out.T.contiguous()[1:]])
def test_an_upstream_gradient_of_any_layout(upstream):
    results = []
    for layer in with_twin(nn.EmbeddingBag(5, 3)):
        upstream(layer(torch.tensor([[1, 2], [2, 4]]))).sum().backward()
        results.append(layer.weight.grad)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("strategy", ["direct", "sorted"])
def test_an_id_changed_behind_autograds_back_is_caught(strategy):
    ids = torch.tensor([0, 1])
    out = nw.Embedding(4, 3, strategy=strategy)(ids)
    ids.numpy()[1] = 99
    with pytest.raises(IndexError, match="id 99"):
        out.sum().backward()


@pytest.mark.parametrize("mode", [None, "sum", "mean", "max"])
def test_double_backward(mode):
    layer = nw.EmbeddingBag(5, 3, mode=mode) if mode else nw.Embedding(5, 3)
    ids = torch.tensor([[0, 1, 1], [4, 1, 2]])

    def function(weight, *factors):
        inputs = (ids, None, *factors) if mode else (ids,)
        return torch.func.functional_call(layer, {"weight": weight}, inputs).sin()

    shapes = [(5, 3), (2, 3)] if mode == "sum" else [(5, 3)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradgradcheck(function, inputs)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 8, padding_idx=0), nn.Linear(8, 9)
        self.bags = nn.ModuleList(nn.EmbeddingBag(9, 8, mode=mode) for mode in ("mean", "max"))
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids).sum(1) + self.bags[0](ids) + self.bags[1](ids))


def gradients(model, run):
    model.zero_grad()
    run(torch.arange(1200).view(2, 600) ** 2 % 3).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def test_tied_weights_under_autocast():
    ours, theirs = with_twin(Tied())
    actual, expected = (gradients(m, torch.autocast("cpu")(m.forward)) for m in (ours, theirs))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_compiled_whole_the_gradient_has_the_same_bits():
    model, _ = with_twin(Tied())
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradients(model, compiled), gradients(model, model), rtol=0, atol=0)


def test_our_operators_are_kept_out_of_cuda_graphs():
    for name in "sum_rows", "pool", "pool_backward":
        assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.netwright, name).default.tags


def test_tracers_and_transforms_see_pytorchs_operators():
    (ours, theirs), ids = with_twin(Tied()), torch.tensor([[1, 2], [3, 3]])
    for recorded in (
        torch.export.export(ours, (ids,)).module(),
        torch.fx.symbolic_trace(ours),
        torch.jit.script(ours),
        make_fx(ours)(ids + 1),
    ):
        torch.testing.assert_close(recorded(ids), theirs(ids))
    torch.testing.assert_close(torch.vmap(ours.table)(ids), theirs.table(ids))


def test_swap_keeps_parameters_and_hooks_and_spares_subclasses():
    class Scaled(nn.Embedding):
        pass

    model, calls = nn.ModuleList([nn.Embedding(3, 2), Scaled(3, 2)]), []
    weight = model[0].weight
    model[0].register_forward_hook(lambda *_: calls.append(1))
    assert (nw.embedding.swap(model), nw.embedding.swap(model)) == (1, 0)
    model[0](torch.tensor([0]))
    assert ([*map(type, model)], model[0].weight is weight, calls) == (
        [nw.Embedding, Scaled],
        True,
        [1],
    )
    with pytest.raises(nw.errors.ArgumentError, match="'direct'"):
        nw.Embedding(1, 1, strategy="fast")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_lookup_into_recycled_memory(dtype):
    layer, ids = nw.Embedding(500, 37), torch.randint(500, (100, 90), dtype=dtype).T
    first, second = layer(ids), layer(499 - ids)  # neither may take the other's memory
    assert torch.equal(first, layer.weight[ids])
    assert torch.equal(second, layer.weight[499 - ids])
    for outside in -1, 500:
        ids[-1, -1] = outside
        with pytest.raises(IndexError):
            layer(ids)
