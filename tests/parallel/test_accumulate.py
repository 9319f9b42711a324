"""In one process, `accumulate` does what PyTorch's own loop does."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import netwright as nw
from netwright.errors import ArgumentError
from netwright.parallel._shares import share
from netwright.parallel._tree import TreeSum, nodes_within


def steps(micro_batches=5, seed=0):
    samples = torch.randn(48, 3, 6, generator=torch.Generator().manual_seed(0)) * 2 + 1
    return nw.DataLoader(samples, batch_size=4, micro_batches=micro_batches, seed=seed)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("calls", [1, 2])
def test_gradients_and_statistics_are_those_of_a_plain_loop(momentum, calls):
    ours = nn.Sequential(
        nn.Conv1d(3, 4, 1),
        nn.BatchNorm1d(4, momentum=momentum),
        nn.Tanh(),
        nn.BatchNorm1d(4).eval(),
        nn.InstanceNorm1d(4, track_running_stats=calls == 1),
        nn.Linear(6, 2),
    )
    theirs = copy.deepcopy(ours)
    for step in steps():  # gradients add up over the steps, in both
        for batch in nw.accumulate(ours, step):
            sum(ours(batch + call).square().mean() for call in range(calls)).backward()
        for batch in step:
            loss = sum(theirs(batch + call).square().mean() for call in range(calls))
            (loss / step.size).backward()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
        gradients = [[p.grad for p in model.parameters()] for model in (ours, theirs)]
        torch.testing.assert_close(*gradients)


def test_sparse_gradients_stay_sparse_and_unused_ones_stay_none():
    model = nn.ModuleList([nn.Embedding(9, 2, sparse=True), nn.Linear(1, 1)])
    (step,) = nw.DataLoader(torch.tensor([1, 1, 4, 1]), batch_size=2, micro_batches=2)
    for ids in nw.accumulate(model, step):
        model[0](ids).sum().backward()
    assert model[0].weight.grad.indices().tolist() == [[1, 4]]
    assert model[0].weight.grad.values().tolist() == [[1.5, 1.5], [0.5, 0.5]]
    assert model[1].weight.grad is None


def test_each_batch_has_its_own_random_numbers_and_the_scripts_go_on():
    def draw():
        return torch.rand(()).item(), np.random.rand(), random.random()

    def seed(value):
        torch.manual_seed(value), np.random.seed(value), random.seed(value)

    def draws(loader):
        return [draw() for step in loader for _ in nw.accumulate(nn.Identity(), step)]

    seed(1)
    expected = draw()
    seed(1)
    first = draws(steps())
    assert draw() == expected
    assert draws(steps()) == first
    assert len({number for three in first + draws(steps(seed=1)) for number in three}) == 72


def test_a_break_is_refused_before_the_weights_change():
    model = nn.Linear(6, 1)
    optimizer = torch.optim.SGD(model.parameters())
    before = model.weight.clone()
    step = next(iter(steps()))
    for batch in nw.accumulate(model, step):
        model(batch).sum().backward()
        break
    with pytest.raises(ArgumentError, match="left before its end"):
        optimizer.step()
    assert model.weight.equal(before)


def backward(model, step):
    for batch in nw.accumulate(model, step):
        model(batch).sum().backward()


def stray(model, step):
    model(next(iter(step))).sum().backward()


@pytest.mark.parametrize("has_closure", [False, True])
@pytest.mark.parametrize("calls", [[stray], [backward, stray], [stray, backward]])
def test_a_backward_outside_the_loop_is_refused_before_the_weights_change(calls, has_closure):
    model = nn.Linear(6, 1)
    optimizer = torch.optim.SGD(model.parameters())
    before = model.weight.clone()
    loader = iter(steps())
    backward(model, next(loader))
    step = next(loader)

    def closure():
        for call in calls:
            call(model, step)

    with pytest.raises(ArgumentError, match="did not average"):
        optimizer.step(closure if has_closure else closure())
    assert model.weight.equal(before)


@pytest.mark.parametrize("is_used", [False, True])
def test_a_deferred_gradient_outside_the_loop_is_refused(is_used):
    table = nw.Embedding(9, 2, sparse=True)
    optimizer = nw.embedding.SparseAdagrad(table.parameters(), in_backward=True)
    step = next(iter(nw.DataLoader(torch.arange(8), batch_size=2, micro_batches=2)))
    if is_used:
        backward(table, step)
        optimizer.step()
        optimizer.zero_grad()
    stray(table, step)
    with pytest.raises(ArgumentError, match="did not average"):
        optimizer.step()


@pytest.mark.parametrize("set_to_none", [False, True])
def test_stray_gradients_may_be_zeroed_and_averaged_ones_edited(set_to_none):
    maker, critic = nn.Linear(6, 6), nn.Linear(6, 1)
    optimizers = {model: torch.optim.SGD(model.parameters(), 1) for model in (maker, critic)}
    for step in steps():
        for model, optimizer in optimizers.items():
            optimizer.zero_grad(set_to_none)
            for batch in nw.accumulate(model, step):
                critic(maker(batch)).sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            model.bias.grad = torch.ones_like(model.bias)
            expected = model.bias - 1
            optimizer.step()
            assert model.bias.equal(expected)


@pytest.mark.parametrize("limit", [2, 100])
def test_training_after_the_loop_over_steps_is_left_alone(limit):
    model = nn.Linear(6, 1)
    loader = steps()
    for step in loader.batches(limit):
        backward(model, step)
        if limit == 100:
            break
    model.zero_grad()
    model(torch.ones(6)).backward()
    expected = model.bias - 1
    torch.optim.SGD(model.parameters(), 1).step()
    assert model.bias.equal(expected)


@pytest.mark.parametrize(
    ("layer", "words"),
    [(nn.SyncBatchNorm(3), "0 is a SyncBatchNorm"), (nn.LazyLinear(2), "0 is a lazy module")],
)
def test_layers_that_depend_on_the_ranks_are_refused_at_the_first_step(layer, words):
    with pytest.raises(ArgumentError, match=words):
        next(nw.accumulate(nn.Sequential(layer), next(iter(steps()))))


def test_a_batch_is_not_a_step():
    with pytest.raises(ArgumentError, match="micro_batches=n"):
        nw.accumulate(nn.Identity(), torch.zeros(2))


@given(st.integers(1, 70), st.integers(1, 70), st.randoms())
def test_the_sum_has_the_same_bits_however_it_is_shared_out(size, ranks, rng):
    terms = torch.randn(size, 64, generator=torch.Generator().manual_seed(size))

    def summed(numbers):
        tree = TreeSum(size, torch.add)
        for number in numbers:
            tree.add(range(number, number + 1), terms[number])
            assert len(tree.sums) <= 2 * math.log2(len(numbers)) + 1
        assert [*tree.sums] == nodes_within(size, numbers)
        return [*tree.sums.items()]

    parts = [part for rank in range(ranks) for part in summed(share(size, rank, ranks))]
    rng.shuffle(parts)
    tree = TreeSum(size, torch.add)
    for part in parts:
        tree.add(*part)
    total = tree.total()
    assert total.equal(summed(range(size))[0][1])
    torch.testing.assert_close(total, terms.sum(0))
