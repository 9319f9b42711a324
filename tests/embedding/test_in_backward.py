"""`in_backward=True` gives the bits of a separate step, or says that it does not."""

import gc
from functools import partial

import pytest
import torch

import netwright as nw
from netwright.embedding import Embedding, EmbeddingBag, SparseAdagrad, SparseAdam, clip_grad_norm_
from netwright.errors import ArgumentError
from tests.embedding.reference import make_ids

IDS = make_ids("zipf", 4000, 3000).view(-1, 8)


def trained(layer_kind, optimizer_kind, loss, in_backward):
    torch.manual_seed(0)
    layer = layer_kind(3000, 37, sparse=True)
    optimizer = optimizer_kind(layer.parameters(), lr=0.1, in_backward=in_backward)
    for _ in range(3):
        optimizer.zero_grad()
        loss(layer).backward()
        optimizer.step()
    return layer.weight


def once(layer):
    return (layer(IDS) - 5).square().sum()


@pytest.mark.parametrize(
    ("layer", "optimizer"),
    [
        (partial(Embedding, padding_idx=int(IDS[0, 0])), SparseAdam),
        (partial(Embedding, dtype=torch.bfloat16), SparseAdagrad),
        (EmbeddingBag, partial(SparseAdagrad, rowwise=True)),
    ],
)
def test_no_gradient_is_made(layer, optimizer):
    separate, fused = (trained(layer, optimizer, once, flag) for flag in (False, True))
    assert torch.equal(separate, fused)
    assert fused.grad is None


@pytest.mark.parametrize(
    "other", [lambda layer: layer(IDS[:9]).sin().sum(), lambda layer: layer.weight[3].sum()]
)
def test_a_table_with_two_uses_takes_one_step(other):
    def loss(layer):
        return once(layer) + other(layer)

    assert torch.equal(*(trained(Embedding, SparseAdagrad, loss, flag) for flag in (False, True)))


def test_only_a_whole_backward_pass_with_a_live_optimizer_updates():
    layer = Embedding(3000, 37, sparse=True)
    before, optimizer = layer.weight.clone(), SparseAdam(layer.parameters(), in_backward=True)
    (gradient,) = torch.autograd.grad(once(layer), layer.weight)
    earlier = torch.ones(1, requires_grad=True).exp()
    earlier.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (once(layer) + earlier).backward()
    with pytest.raises(ArgumentError, match="in_backward"):
        clip_grad_norm_(layer.parameters(), 1)
    del optimizer
    gc.collect()
    once(layer).backward()
    assert torch.equal(layer.weight, before)
    assert torch.equal(layer.weight.grad.to_dense(), gradient.to_dense())


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda loss, other: torch.autograd.grad(loss, other),
        lambda loss, other: loss.backward(inputs=[other]),
    ],
)
def test_a_pass_for_other_inputs_takes_no_step(differentiate):
    layer, factors = EmbeddingBag(3000, 5, mode="sum", sparse=True), torch.ones(IDS.shape)
    before, optimizer = layer.weight.clone(), SparseAdam(layer.parameters(), in_backward=True)
    differentiate(layer(IDS, None, factors.requires_grad_()).square().sum(), factors)
    optimizer.step()
    assert torch.equal(layer.weight, before)
    assert not optimizer.state


def clip_by_hook(layer):
    layer.weight.register_hook(lambda gradient: gradient * 0.5)


def clip_after_accumulation(layer):
    layer.weight.register_post_accumulate_grad_hook(lambda w: setattr(w, "grad", w.grad * 0.5))


@pytest.mark.parametrize("change", [clip_by_hook, clip_after_accumulation, Embedding.eval])
def test_a_table_whose_gradient_is_needed_waits_for_the_step(change):
    results = []
    for in_backward in False, True:
        torch.manual_seed(0)
        layer = Embedding(3000, 5, sparse=True)
        before = layer.weight.clone()
        optimizer = SparseAdagrad(layer.parameters(), eps=1.0, in_backward=in_backward)
        change(layer)
        once(layer).backward()
        assert torch.equal(layer.weight, before)
        optimizer.step()
        results.append(layer.weight)
    assert torch.equal(*results)


def accumulate(model, optimizer):
    once(model).backward()
    once(model).backward()


def accumulate_onto_a_step(model, optimizer):
    once(model).backward()
    (once(model) + once(model)).backward()
    optimizer.step()


def skip_a_step(model, optimizer):
    once(model).backward()
    optimizer.zero_grad()
    once(model).backward()


def clip(model, optimizer):
    once(model).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def scale(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(once(model)).backward()
    scaler.step(optimizer)


def set_the_rate_late(model, optimizer):
    once(model).backward()
    optimizer.param_groups[0]["lr"] /= 2
    optimizer.step()


@pytest.mark.parametrize(
    ("loop", "cause"),
    [
        (accumulate, "second backward"),
        (accumulate_onto_a_step, "second backward"),
        (skip_a_step, "second backward"),
        (clip, "not clipped"),
        (scale, "GradScaler"),
        (set_the_rate_late, "learning rate"),
    ],
)
def test_what_comes_too_late_is_reported(loop, cause):
    model = torch.nn.Sequential(Embedding(3000, 5, sparse=True), torch.nn.Linear(5, 1))
    with pytest.warns(UserWarning, match=cause) as caught:
        loop(model, SparseAdagrad(model.parameters(), in_backward=True))
    assert "in_backward" in str(caught[0].message)
    assert caught[0].filename == __file__


def test_a_scaler_with_nothing_to_unscale_is_refused():
    layer = Embedding(3000, 5, sparse=True)
    with pytest.raises(ArgumentError, match="GradScaler"):
        scale(layer, SparseAdam(layer.parameters(), in_backward=True))


@pytest.mark.filterwarnings("error")
def test_an_ordinary_loop_is_not_warned():
    tables, head = [Embedding(3000, 5, sparse=True) for _ in range(2)], torch.nn.Linear(5, 1)
    optimizer = SparseAdagrad([table.weight for table in tables], in_backward=True)
    scheduler, steps = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), []
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    for _ in range(2):
        for table in tables:
            head(table(IDS)).sum().backward()
            assert table.weight.grad is None
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    assert [optimizer.state[table.weight]["step"] for table in tables] == [len(steps)] * 2
    assert {type(table.weight) for table in tables} == {torch.nn.Parameter}


def test_a_table_is_saved_as_a_parameter_before_the_step(tmp_path):
    layer = Embedding(3000, 5, sparse=True)
    optimizer = SparseAdam(layer.parameters(), in_backward=True)
    layer(IDS).sum().backward()
    nw.save(layer.weight, tmp_path / "table.safetensors")
    optimizer.step()
    loaded = nw.load(tmp_path / "table.safetensors")
    assert type(loaded) is torch.nn.Parameter
    assert torch.equal(loaded, layer.weight)
