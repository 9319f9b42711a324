"""`in_backward=True` gives the bits of an ordinary step, or raises before the table changes."""

import gc
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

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
    optimizer.step()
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


def clip(model, optimizer):
    once(model).backward()
    clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def scale(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    for factor in torch.inf, 1:
        optimizer.zero_grad()
        scaler.scale(once(model) * factor).backward()
        scaler.step(optimizer)
        scaler.update()


def set_the_rate_late(model, optimizer):
    once(model).backward()
    optimizer.param_groups[0]["lr"] /= 2
    optimizer.step()


def edit_by_hand(model, optimizer):
    once(model).backward()
    model[0].weight.grad *= 0.5
    optimizer.step()


def add_a_penalty_later(model, optimizer):
    once(model).backward()
    model[0].weight[3].sum().backward()
    optimizer.step()


def use_four_times(model, optimizer):
    sum(model(IDS[n:]).sin().sum() for n in range(4)).backward()
    optimizer.step()


def use_inside_and_outside_a_nested_pass(model, optimizer):
    one = torch.ones(1, requires_grad=True)
    inner = checkpoint(lambda factor: once(model) * factor, one, use_reentrant=True)
    (inner + model(IDS[:9]).sin().sum()).backward()
    optimizer.step()


def accumulate(model, optimizer):
    for step in nw.DataLoader(IDS[:60], batch_size=10, micro_batches=3):
        for ids in nw.accumulate(model, step):
            model(ids).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def model_and_optimizer(in_backward):
    torch.manual_seed(0)
    model = torch.nn.Sequential(Embedding(3000, 5, sparse=True), torch.nn.Linear(5, 1))
    return model, SparseAdagrad(model.parameters(), eps=1.0, in_backward=in_backward)


@pytest.mark.parametrize(
    "loop",
    [
        clip,
        scale,
        set_the_rate_late,
        edit_by_hand,
        add_a_penalty_later,
        use_four_times,
        use_inside_and_outside_a_nested_pass,
        accumulate,
    ],
)
def test_a_loop_that_needs_the_gradient_gets_the_ordinary_result(loop):
    pairs = [model_and_optimizer(flag) for flag in (False, True, False)]
    for pair in pairs[:2]:
        loop(*pair)
    ordinary, fused, untrained = (model[0].weight for model, _ in pairs)
    assert torch.equal(fused, ordinary)
    assert not torch.equal(fused, untrained)
    assert type(fused) is torch.nn.Parameter


@pytest.mark.parametrize("between", [lambda _: None, SparseAdagrad.zero_grad])
def test_a_second_backward_raises_before_the_table_changes(between):
    model, optimizer = model_and_optimizer(True)
    before = model[0].weight.clone()
    once(model).backward()
    between(optimizer)
    with pytest.raises(ArgumentError, match=r"second backward.*in_backward=False"):
        once(model).backward()
    assert torch.equal(model[0].weight, before)


def test_ids_that_are_overwritten_before_the_step_are_refused():
    model, optimizer = model_and_optimizer(True)
    before, ids = model[0].weight.clone(), IDS.clone()
    model(ids).sum().backward()
    ids.zero_()
    with pytest.raises(ArgumentError, match="changed in place"):
        optimizer.step()
    assert torch.equal(model[0].weight, before)


def test_tables_may_have_a_backward_pass_each():
    tables, head = [Embedding(3000, 5, sparse=True) for _ in range(2)], torch.nn.Linear(5, 1)
    optimizer = SparseAdagrad([table.weight for table in tables], in_backward=True)
    scheduler, steps = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), []
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    for _ in range(2):
        for table in tables:
            head(table(IDS)).sum().backward()
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    assert [optimizer.state[table.weight]["step"] for table in tables] == [len(steps)] * 2
    assert [(type(t.weight), t.weight.grad) for t in tables] == [(torch.nn.Parameter, None)] * 2


def test_a_checkpointer_does_not_make_the_gradient_be_built(tmp_path):
    layer = Embedding(3000, 5, sparse=True)
    optimizer = SparseAdam(layer.parameters(), in_backward=True)
    before = layer.weight.clone()
    with nw.Checkpointer(tmp_path, {"layer": layer, "optimizer": optimizer}):
        layer(IDS).sum().backward()
        optimizer.step()
    assert layer.weight.grad is None
    assert not torch.equal(layer.weight, before)
    assert nw.checkpoints(tmp_path)[-1].step == 1


def test_a_table_is_saved_as_a_parameter_before_the_step(tmp_path):
    layer = Embedding(3000, 5, sparse=True)
    optimizer = SparseAdam(layer.parameters(), in_backward=True)
    layer(IDS).sum().backward()
    nw.save(layer.weight, tmp_path / "table.safetensors")
    loaded = nw.load(tmp_path / "table.safetensors")
    assert type(loaded) is torch.nn.Parameter
    assert torch.equal(loaded, layer.weight)
    optimizer.step()
    assert not torch.equal(loaded, layer.weight)
