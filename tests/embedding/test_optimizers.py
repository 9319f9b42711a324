"""The sparse optimizers against PyTorch's."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from netwright.embedding import Embedding, SparseAdagrad, SparseAdam, clip_grad_norm_
from netwright.errors import StateError
from tests.embedding.reference import make_ids

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")
ADAGRAD = {"lr_decay": 0.1, "initial_accumulator_value": 0.2}
PAIRS = {
    "adam": (SparseAdam, torch.optim.SparseAdam),
    "adagrad": (partial(SparseAdagrad, **ADAGRAD), partial(torch.optim.Adagrad, **ADAGRAD)),
}


def table(kind=Embedding, dtype=torch.float32, sparse=True):
    torch.manual_seed(0)
    return kind(3000, 37, sparse=sparse, dtype=dtype)


def train(layer, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        for count in (2000 + step, 0, 7):
            (layer(make_ids("uniform", count, 3000)) - 5).square().sum().backward()
        optimizer.step()
    return layer.weight


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("maximize", [False, True])
def test_they_agree_with_pytorch_and_exchange_state(name, dtype, maximize):
    layers = table(dtype=dtype), table(nn.Embedding, dtype)
    state = None
    for turn in range(3):  # ours, theirs, ours; on layers of both kinds
        optimizer = PAIRS[name][turn % 2](layers[0].parameters(), lr=0.1, maximize=maximize)
        if state:
            optimizer.load_state_dict(state)
        train(layers[0], optimizer, range(2 * turn, 2 * turn + 2))
        state = copy.deepcopy(optimizer.state_dict())
    theirs = PAIRS[name][1](layers[1].parameters(), lr=0.1, maximize=maximize)
    torch.testing.assert_close(layers[0].weight, train(layers[1], theirs, range(6)))


@pytest.mark.parametrize("kind", [SparseAdam, SparseAdagrad, partial(SparseAdagrad, rowwise=True)])
def test_threads_change_no_bit_and_repeats_are_summed(kind):
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        layer = table(nn.Embedding)  # its gradients are not coalesced
        results.append(train(layer, kind(layer.parameters()), range(2)))
    assert all(torch.equal(result, results[0]) for result in results)
    layer = table()
    torch.testing.assert_close(train(layer, kind(layer.parameters()), range(2)), results[0])


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_one_step_for_tables_that_cannot_share_a_launch(name, set_to_none):
    results = []
    for kind in PAIRS[name]:
        layers = [table(), table(nn.Embedding), table(dtype=torch.float64), table(), table()]
        layers[-1].weight.data = layers[-2].weight.data
        optimizer = kind([layer.weight for layer in layers], lr=0.1)
        for count in 2000, 300:
            optimizer.zero_grad(set_to_none)
            for layer in layers:
                (layer(make_ids("zipf", count, 3000)) - 5).square().sum().backward()
            optimizer.step()
        results.append([layer.weight for layer in layers])
    torch.testing.assert_close(*results)


def test_a_gradient_that_claims_to_be_coalesced_is_checked():
    layer = table()
    rows, options = torch.tensor([[5, 3000]]), {"is_coalesced": True, "check_invariants": False}
    layer.weight.grad = torch.sparse_coo_tensor(rows, torch.ones(2, 37), (3000, 37), **options)
    with pytest.raises(IndexError, match="id 3000"):
        SparseAdagrad(layer.parameters()).step()


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rowwise_is_the_formula(sparse, dtype):
    layer = table(sparse=sparse, dtype=dtype)
    expected, sums = layer.weight.detach().float().clone(), torch.zeros(3000)
    optimizer = SparseAdagrad(layer.parameters(), lr=0.1, rowwise=True)
    for step in range(2):
        train(layer, optimizer, [step])
        gradient = layer.weight.grad.to_dense().float()
        sums += gradient.square().mean(1)
        expected -= 0.1 * gradient / (sums.sqrt()[:, None] + 1e-10)
    tolerance = 1e-5 if dtype == torch.float32 else 0.04
    torch.testing.assert_close(layer.weight.float(), expected, atol=tolerance, rtol=0)


def test_rowwise_takes_adagrads_state_but_not_the_reverse():
    layer = table()
    theirs, ours = (
        torch.optim.Adagrad(layer.parameters()),
        SparseAdagrad([layer.weight], rowwise=True),
    )
    train(layer, theirs, [0])
    ours.load_state_dict(theirs.state_dict())
    assert torch.equal(ours.state[layer.weight]["sum"], theirs.state[layer.weight]["sum"].mean(1))
    with pytest.raises(StateError, match="rowwise=True"):
        SparseAdagrad(layer.parameters()).load_state_dict(ours.state_dict())


def test_state_of_another_table_is_refused():
    small, large = Embedding(3, 37, sparse=True), table()
    optimizer = SparseAdagrad(large.parameters())
    optimizer.load_state_dict(SparseAdagrad(small.parameters()).state_dict())
    with pytest.raises(StateError, match=r"\[3, 37\]"):
        train(large, optimizer, [0])


@pytest.mark.parametrize("norm_type", [2.0, float("inf")])
def test_clipping_matches_pytorch_on_dense_copies(norm_type):
    outcomes = []
    for sparse, clip in (True, clip_grad_norm_), (False, nn.utils.clip_grad_norm_):
        model = nn.Sequential(table(nn.Embedding, sparse=sparse), nn.Linear(37, 2))
        model(torch.tensor([1, 1, 5])).square().sum().backward()
        norm = clip(model.parameters(), 0.5, norm_type)
        outcomes.append([norm, *(p.grad.to_dense() for p in model.parameters())])
    assert outcomes[0][0] > 0.5
    torch.testing.assert_close(*outcomes)
