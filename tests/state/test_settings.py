"""A restart whose script builds the state otherwise is refused, or amends the run."""

import argparse
import functools
import re
import time
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW, lr_scheduler

import netwright as nw
from netwright.errors import CheckpointError
from tests.compare import assert_same

pytestmark = pytest.mark.filterwarnings("error")


class Net(nn.Module):
    def __init__(self, order="ab", dropout=0.0, activation=nn.Tanh, base=1.0, queue=2):
        super().__init__()
        for name in order:
            torch.manual_seed(ord(name))
            self.add_module(name, nn.Linear(4, 4))
        torch.manual_seed(0)
        self.between = nn.Sequential(activation(), nn.Dropout(dropout))
        self.register_buffer("table", torch.arange(4) * base, persistent=False)
        self.queue = torch.zeros(queue)

    def forward(self, inputs):
        self.queue += 1
        return self.b(self.between(self.a(inputs + self.table)) * 3)


class Average:
    def __init__(self, decay):
        self.decay, self.value = decay, 0.0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def built(net=Net, optimizer=AdamW, groups=nn.Module.parameters, scheduler=None, lr=0.1, **more):
    state = {"model": (model := net()), "optimizer": optimizer(groups(model), lr=lr), **more}
    return state | ({"scheduler": scheduler(state["optimizer"])} if scheduler else {})


def train(folder, state, stop, before=lambda *_: None, **options):
    with suppress(KeyError), nw.Checkpointer(folder, state, every=2, **options) as run:
        while run.steps < stop:
            before(state, run.steps)
            model = state["model"]
            model(torch.randn(3, 4, dtype=model.a.weight.dtype)).square().mean().backward()
            state["optimizer"].step()
            model.zero_grad()
            if isinstance(scheduler := state.get("scheduler"), lr_scheduler.ReduceLROnPlateau):
                scheduler.step(1.0)
            elif scheduler:
                scheduler.step()
            run.step()
        raise KeyError
    return state


def weights(state):
    return dict(sorted(state["model"].state_dict().items()))


def rate(state):
    return state["optimizer"].param_groups[0]["lr"]


def cosine(length):
    return functools.partial(lr_scheduler.CosineAnnealingLR, T_max=length)


def linear(length):
    options = argparse.Namespace(length=length)
    return functools.partial(lr_scheduler.LambdaLR, lr_lambda=lambda n: 1 - n / options.length)


def decay(step, *, length):
    return 1 - step / length


def bound(length):
    return lambda o: lr_scheduler.LambdaLR(o, functools.partial(decay, length=length))


def configured(length):
    config = {"length": length, "run": time.perf_counter()}

    def factor(step, settings):
        return 1 - step / settings["length"]

    return lambda o: lr_scheduler.LambdaLR(o, lambda step: factor(step, config))


def chained(length):
    return lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), cosine(length)(o)], [2]
    )


def one_cycle(length):
    return functools.partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=length)


def net(**options):
    return {"net": functools.partial(Net, **options)}


CHANGES = [
    ({}, {"lr": 0.01}, "optimizer", "lr in the group of model.a.bias was 0.1, and is now 0.01"),
    ({}, {"optimizer": SGD}, "optimizer", "class was AdamW, and is now SGD"),
    (
        {"groups": lambda m: m.a.parameters()},
        {},
        "optimizer",
        "parameter groups was .*model.b.bias",
    ),
    ({}, net(dropout=0.5), "model", "model.between.1: p was 0.0, and is now 0.5"),
    ({}, net(activation=nn.ReLU), "model", "class was Tanh, and is now ReLU"),
    ({}, net(base=2.0), "model", "model.table with other values"),
    ({}, net(queue=5), "model", r"model.queue as float32 \[5\], and not as float32 \[2\]"),
    ({}, {"net": lambda: Net().double()}, "model", "dtype was float32, and is now float64"),
    ({"scheduler": cosine(9)}, {"scheduler": linear(9)}, "scheduler", "is now LambdaLR"),
    ({"ema": Average(0.9)}, {"ema": Average(0.5)}, "ema", "decay was 0.9, and is now 0.5"),
    ({"args": {"steps": 10}}, {"args": {"steps": 20}}, "args", "steps was 10, and is now 20"),
    ({"c": {"to": torch.half}}, {"c": {"to": torch.float}}, "c", "was float16, and is now float32"),
    ({}, {"extra": {}}, "extra", "but state has"),
]


@pytest.mark.parametrize(("first", "second", "name", "message"), CHANGES)
def test_a_change_is_refused_until_it_is_amended(tmp_path, first, second, name, message):
    train(tmp_path, built(**first), 2)
    state = built(**second)
    before = {key: tensor.clone() for key, tensor in weights(state).items()}
    with pytest.raises(CheckpointError, match=rf"(?s){message}.*amend=\['{name}'\]"):
        train(tmp_path, state, 4)
    assert_same(weights(state), before)
    train(tmp_path, state, 4, amend=[name])
    train(tmp_path, again := built(**second), 4)  # which is now as the checkpoint's
    assert_same(weights(again), weights(state))
    fresh = built(**second)
    assert repr(again["model"]) == repr(fresh["model"])
    assert torch.equal(again["model"].table, fresh["model"].table)
    assert again["model"].queue.shape == fresh["model"].queue.shape
    assert again["model"].a.weight.dtype == fresh["model"].a.weight.dtype
    assert "scheduler" in second or rate(again) == rate(fresh)
    assert "ema" not in second or again["ema"].decay == 0.5
    assert again.get("args", {"steps": 20}) == {"steps": 20}


@pytest.mark.parametrize("schedule", [cosine, linear, bound, configured, chained, one_cycle])
def test_an_amended_schedule_is_the_new_one_at_the_same_step(tmp_path, schedule):
    train(tmp_path / "run", built(scheduler=schedule(10)), 4)
    with pytest.raises(CheckpointError, match=r"was 10, and is now 20|was \["):
        train(tmp_path / "run", built(scheduler=schedule(20)), 4)
    options = {"amend": ["scheduler", "optimizer"]}
    for stop in 6, 8:
        resumed = train(tmp_path / "run", built(scheduler=schedule(20), lr=0.2), stop, **options)
    unbroken = train(tmp_path / "unbroken", built(scheduler=schedule(20), lr=0.2), 8)
    assert rate(resumed) == rate(unbroken)
    assert [state["step"] for state in resumed["optimizer"].state.values()] == [8] * 4


def test_a_schedule_is_not_changed_by_fields_that_it_does_not_read(tmp_path):
    for stop in 2, 4:
        state = train(tmp_path, built(scheduler=configured(8)), stop)
    assert rate(state) == 0.05


def test_an_amended_rate_keeps_the_reductions_so_far(tmp_path):
    plateau = functools.partial(lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=0)
    assert rate(train(tmp_path, built(scheduler=plateau, lr=1.0), 4)) == 0.125
    assert rate(train(tmp_path, built(scheduler=plateau, lr=0.5), 4, amend=["optimizer"])) == 0.0625


def by_hand(state, step):
    state["optimizer"].param_groups[0]["lr"] = 0.1 / (step + 1)
    state["model"].between[1].p = step / 10
    state["model"].a.requires_grad_(step < 3)
    state["log"]["patience"] += step > 1


@pytest.mark.parametrize("amend", [(), ("model", "optimizer", "log")])
def test_what_a_run_sets_by_hand_is_no_change_of_the_script(tmp_path, amend):
    def fresh():
        return built(log={"patience": 0})

    unbroken = train(tmp_path / "unbroken", fresh(), 7, by_hand)
    train(tmp_path / "run", state := fresh(), 3, by_hand)
    train(tmp_path / "run", state, 5, by_hand, amend=amend)  # the same objects, as in a notebook
    resumed = train(tmp_path / "run", fresh(), 7, by_hand, amend=amend)
    assert_same(weights(resumed), weights(unbroken))
    assert resumed["log"] == unbroken["log"]


def test_what_differs_at_each_start_is_restored(tmp_path):
    def about(number):
        run = {"run_id": f"a{number}", "launched": time.time() - 9 + number, "seed": number}
        return run | {"epochs": 3, "logger": dict(run)}

    first = train(tmp_path, built(about=about(1)), 2)["about"]
    assert train(tmp_path, built(about=about(2)), 2)["about"] == first


def restart(folder, before, after, **options):
    for config in before, after:
        with nw.Checkpointer(folder, {"config": config}, **options):
            pass
    return after


@pytest.mark.parametrize(
    ("key", "before", "after"),
    [
        ("weight_decay", 0.1, 0),
        ("max_steps", 100, -1),
        ("tokens", 2e9, 4e10),
        ("decay_start", 10, 20),
        ("pad_id", 1, 2),
        ("mixup", False, True),
        ("clip", 1.0, None),
        ("loss", "l1", "huber"),
        ("rank", 8, 16),
        ("seed_fraction", 0.1, 0.2),
        ("host_weight", 1, 2),
        ("model", "org/a", "org/b"),
        ("betas", [0.9, 0.99], [0.8, 0.9]),
        ("layers", [1, 2], [3, 4]),
        (7, 0.5, 0.25),
    ],
)
def test_an_edited_value_is_never_overruled(tmp_path, key, before, after):
    old, new = ({"inner": {"lr": 0.1, key: value}} for value in (before, after))
    with pytest.raises(CheckpointError, match=re.escape(f"{key} was {before}, and is now {after}")):
        restart(tmp_path, old, new)
    with nw.Checkpointer(tmp_path, {"config": new}, amend=["config"]):
        assert new == {"inner": {"lr": 0.1, key: after}}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"lr": 0.1, "out": "/tmp/a"}, {"lr": 0.1, "out": Path("/tmp/b")}),
        ({"lr": 0.1, "held_out": [*range(9)]}, {"lr": 0.1, "held_out": [*range(1, 10)]}),
        ({"lr": 0.1, "out": "runs/2025-01-02"}, {"lr": 0.1, "out": "runs/2025-01-03"}),
        ({"count": 5, "best": 0.5}, {"count": 0, "best": float("inf")}),
    ],
)
def test_a_value_that_may_be_made_at_each_start_is_restored_aloud(tmp_path, before, after):
    assert restart(tmp_path / "amended", before, deepcopy(after), amend=["config"]) == after
    assert restart(tmp_path / "inexact", before, deepcopy(after), exact=False) == before
    with pytest.warns(UserWarning, match=r"(?s) was .*, and is now .*amend=\['config'\]"):
        assert restart(tmp_path / "exact", before, after) == before


def test_a_new_run_id_does_not_hide_what_the_run_did_to_a_module_beside_it(tmp_path):
    def state(run_id):
        return {"all": {"run_id": run_id, "norm": nn.BatchNorm1d(2)}}

    with nw.Checkpointer(tmp_path, first := state("a")):
        first["all"]["norm"].running_mean = torch.ones(5)
    with nw.Checkpointer(tmp_path, second := state("b")):
        assert second["all"]["norm"].running_mean.tolist() == [1] * 5


class Stateless:
    """As timm's schedulers are written: no LRScheduler, and told the epoch by the script."""

    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.rates = [g.setdefault("initial_lr", g["lr"]) for g in optimizer.param_groups]
        optimizer.param_groups[0]["lr"] = 1e-5  # of the warm-up

    def state_dict(self):
        return {"rates": self.rates}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_an_amended_rate_goes_on_from_where_another_librarys_scheduler_stood(tmp_path):
    def by_epoch(state, step):
        if step % 4 == 0:
            state["optimizer"].param_groups[0]["lr"] = state["epochs"].rates[0] / (2 + step)

    def run(stop, lr):
        state = built(lr=lr)
        state["epochs"] = Stateless(state["optimizer"])
        return rate(train(tmp_path, state, stop, by_epoch, amend=["optimizer"]))

    assert [run(2, lr=1.0), run(4, lr=0.5), run(6, lr=0.5)] == [1 / 2, 0.5 / 2, 0.5 / 6]


def by_layer(model):
    layers = (layer for layer in model.children() if isinstance(layer, nn.Linear))
    return [{"params": each.parameters(), "lr": 0.1 + 0.1 * (each is model.a)} for each in layers]


@pytest.mark.parametrize("groups", [nn.Module.parameters, by_layer])
def test_optimizer_state_follows_the_names_of_parameters(tmp_path, groups):
    options = {"groups": groups, "scheduler": cosine(9)}
    unbroken = train(tmp_path / "unbroken", built(**options), 6)
    train(tmp_path / "run", built(**options), 2)
    resumed = train(tmp_path / "run", built(**net(order="ba"), **options), 6)
    assert_same(weights(resumed), weights(unbroken))


def test_an_amended_optimizer_keeps_the_moments_of_the_parameters_that_it_had(tmp_path):
    first = train(tmp_path, built(groups=lambda model: model.b.parameters()), 2)
    second = train(tmp_path, built(), 2, amend=["optimizer"])
    moments = (state["optimizer"].state[state["model"].b.weight] for state in (first, second))
    assert_same(*moments)
    assert second["model"].a.weight not in second["optimizer"].state


def test_a_fork_may_build_anew_what_it_resets(tmp_path):
    train(tmp_path / "first", built(), 2)
    options = {"start_from": tmp_path / "first", "reset": ["model", "optimizer"]}
    state = train(tmp_path / "second", built(**net(base=2.0, queue=5), lr=0.5), 4, **options)
    assert (state["model"].queue.tolist(), rate(state)) == ([2] * 5, 0.5)


def test_a_restore_deletes_only_what_the_run_had(tmp_path):
    with nw.Checkpointer(tmp_path, {"log": (log := {"todo": 1, "heads": [nn.Linear(1, 1)]})}):
        del log["todo"]
    heads = [nn.Linear(1, 1), nn.Linear(1, 1)]
    with nw.Checkpointer(tmp_path, {"log": (new := {"todo": 1, "heads": [*heads], "added": 5})}):
        assert new == {"heads": heads, "added": 5}
    assert_same(heads[0].state_dict(), log["heads"][0].state_dict())


def test_a_table_that_is_drawn_anew_at_each_start_is_restored(tmp_path):
    def model():
        module = nn.Linear(2, 2)
        module.projection = torch.randn(300, 4)
        return module

    with nw.Checkpointer(tmp_path, {"model": (first := model())}):
        pass
    second = model()
    warning = pytest.warns(UserWarning, match="model.projection")
    with warning, nw.Checkpointer(tmp_path, {"model": second}):
        assert torch.equal(second.projection, first.projection)
