"""What a script leaves out of its state is refused, and a correct script never is."""

import copy
import gc
import itertools
from contextlib import closing

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader

import netwright as nw
from netwright.errors import CheckpointError

ROWS = torch.arange(160.0).reshape(40, 4).sin()


def descend(model, optimizer, batch=None):
    batch = torch.randn(4, 4) if batch is None else batch
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def basics():
    model = nn.Linear(4, 4)
    optimizer = Adam(model.parameters(), 0.1)
    return model, optimizer, {"model": model, "optimizer": optimizer}


def run(script, folder, steps=8, **options):
    """A script is a generator. It yields its state, and then once after each step."""
    torch.manual_seed(0)
    program = script()
    state = next(program)
    # Left to the garbage collector, torch's DataLoader waits five seconds for its worker.
    with closing(program), nw.Checkpointer(folder, state, every=3, **options) as checkpoints:
        run.checkpoints = checkpoints
        while checkpoints.steps < steps:
            next(program)
            checkpoints.step()
    return state["model"].state_dict()


class Learner:
    """Saves its model and optimizer, and not its scheduler."""

    def __init__(self):
        self.net, self.optimizer, _ = basics()
        self.scheduler = lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    def state_dict(self):
        return {"optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state["optimizer"])


def scheduler_of_epochs():
    model, optimizer, state = basics()
    schedule = lr_scheduler.StepLR(optimizer, 1)
    yield state
    yield schedule, descend(model, optimizer)


def scaled(*, enabled=True, saved=False):
    model, optimizer, state = basics()
    scaler = torch.amp.GradScaler("cpu", enabled=enabled)
    yield state | ({"scaler": scaler} if saved else {})
    while True:
        scaler.scale(model(ROWS).square().mean()).backward()
        yield scaler.step(optimizer), scaler.update(), optimizer.zero_grad()


def second_scheduler():
    model, optimizer, state = basics()
    first, second = (lr_scheduler.ExponentialLR(optimizer, 0.9) for _ in range(2))
    yield state | {"first": first}
    yield descend(model, optimizer), first.step(), second.step()


def scheduler_built_late():
    model, optimizer, state = basics()
    yield state
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer)
    yield plateau, descend(model, optimizer)


def scheduler_that_a_learner_forgets():
    learner = Learner()
    yield {"model": learner.net, "learner": learner}


def optimizer_with_moments():
    model, optimizer, _ = basics()
    yield {"model": model}
    yield descend(model, optimizer)


def optimizer_behind_its_scheduler():
    model = nn.Linear(4, 4)
    schedule = lr_scheduler.ExponentialLR(SGD(model.parameters()), 0.9)
    yield {"model": model, "schedule": schedule}
    yield descend(model, schedule.optimizer), schedule.step()


def trained_gain():
    model, optimizer, state = basics()
    gain = nn.Parameter(torch.ones(4))
    optimizer.add_param_group({"params": [gain]})
    yield state
    yield (gain * model(ROWS)).sum().backward()  # the first of an accumulation


def discriminator(kind=Adam):
    (model, optimizer, state), critic = basics(), nn.Linear(4, 1)
    other = kind(critic.parameters())
    yield state
    while True:
        yield descend(model, optimizer), descend(critic, other)


def loop_over(loader, /, **more):
    model, optimizer, state = basics()
    yield state | more
    while True:
        for _, batch in enumerate(loader):
            yield descend(model, optimizer, batch)


def sampler_that_workers_outrun():
    sampler = nw.data.RandomSampler(40, seed=0)
    return loop_over(DataLoader(ROWS, 4, sampler=sampler, num_workers=1), sampler=sampler)


def second_loader():
    model, optimizer, state = basics()
    ours = nw.DataLoader(ROWS, 4)
    yield state | {"loader": ours}
    for labelled, unlabelled in zip(ours, DataLoader(ROWS, 4), strict=True):
        yield descend(model, optimizer, labelled + unlabelled)


def unfrozen_later():
    model, head = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
    both = nn.Sequential(model, head)
    optimizer = Adam(both.parameters())
    yield {"model": model, "optimizer": optimizer}
    for step in itertools.count(1):
        head.requires_grad_(step >= 5)
        yield descend(both, optimizer)


def loader_of_a_second_phase():
    model, optimizer, state = basics()
    yield state
    for _ in range(2):
        yield descend(model, optimizer)
    for batch in DataLoader(ROWS, 4):
        yield descend(model, optimizer, batch)


@pytest.mark.parametrize(
    ("script", "step", "words"),
    [
        (scheduler_of_epochs, 0, r"scheduler \(StepLR\) is not in state"),
        (scheduler_that_a_learner_forgets, 0, "scheduler"),
        (scaled, 1, r"scaler \(GradScaler\) is not in state"),
        (second_scheduler, 1, "scheduler"),
        (scheduler_built_late, 1, "ReduceLROnPlateau"),
        (optimizer_with_moments, 1, "optimizer `optimizer` is not in state"),
        (optimizer_behind_its_scheduler, 1, "optimizer"),
        (trained_gain, 1, r"trains parameters .* shape \[4\]"),
        (discriminator, 1, "optimizer"),
        (lambda: loop_over(DataLoader(ROWS, 4)), 1, "torch DataLoader"),
        (lambda: loop_over(nw.DataLoader(ROWS, 4)), 1, r"loader \(DataLoader\) is not in state"),
        (sampler_that_workers_outrun, 1, "torch DataLoader"),
        (lambda: discriminator(SGD), 2, "trains parameters"),
        (second_loader, 2, "torch DataLoader"),
        (unfrozen_later, 5, "trains parameters"),
        (loader_of_a_second_phase, 5, "torch DataLoader"),
    ],
)
def test_an_omission_is_refused_and_no_work_is_lost(script, step, words, tmp_path):
    run.checkpoints = None
    with pytest.raises(CheckpointError, match=words) as refusal:
        run(script, tmp_path)
    assert "exact=False" in str(refusal.value)
    assert (run.checkpoints.steps if run.checkpoints else 0) == step
    saved = sorted(path.name for path in tmp_path.glob("step-*"))
    assert saved[-1:] == ([f"step-{step:09d}.safetensors"] if step > 1 else [])


def test_exact_false_accepts_it(tmp_path):
    run(discriminator, tmp_path, exact=False)
    assert run.checkpoints.steps == 8


def test_a_frozen_heap_hides_nothing_of_the_script(tmp_path):
    _, optimizer, state = basics()
    warmup = lr_scheduler.LinearLR(optimizer)
    gc.freeze()
    with pytest.raises(CheckpointError, match="`warmup`"), nw.Checkpointer(tmp_path, state):
        warmup.step()


def leftovers():
    """An earlier phase left an optimizer, a finished schedule and a pass that was cut short."""
    model, optimizer, state = basics()
    earlier, batches = Adam(model.parameters()), iter(DataLoader(ROWS, 4))
    descend(model, earlier, next(batches))
    warmup = lr_scheduler.LinearLR(optimizer, total_iters=1)
    descend(model, optimizer)
    warmup.step()
    dropped = lr_scheduler.StepLR(optimizer, 1)
    dropped.cycle = dropped
    del dropped
    yield state
    while True:
        yield descend(model, optimizer)


def frozen_teacher():
    """The optimizer was handed the teacher too, which gets no gradient."""
    model, teacher = nn.Linear(4, 4), nn.Linear(4, 4)
    optimizer = Adam([*model.parameters(), *teacher.parameters()])
    yield {"model": model, "optimizer": optimizer}
    while True:
        with torch.no_grad():
            targets = teacher(torch.randn(4, 4))
        yield descend(model, optimizer, targets)


def plain_sgd_at_a_rate_of_the_step():
    model = nn.Linear(4, 4)
    optimizer = SGD(model.parameters())
    yield {"model": model}
    while True:
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + run.checkpoints.steps)
        yield descend(model, optimizer)


def evaluations():
    model, optimizer, state = basics()
    theirs, ours = DataLoader(ROWS, 4), nw.DataLoader(ROWS, 4)
    yield state
    while True:
        with torch.no_grad():
            for batches in theirs, ours, itertools.islice(theirs, 2), [next(iter(theirs))]:
                sum(model(batch).sum() for batch in batches)
        probe = nn.Linear(4, 1)
        fit = Adam(probe.parameters())
        descend(probe, fit)
        yield descend(model, optimizer)


def evaluation_that_goes_round():
    model, optimizer, state = basics()
    loader = nw.DataLoader(ROWS, 4, shuffle=True)
    held_out = iter(DataLoader(ROWS, 4))
    yield state | {"loader": loader}
    for batch in loader.batches(100):
        if run.checkpoints.steps % 2 == 0:
            model(next(held_out))
        yield descend(model, optimizer, batch)


def a_step_for_each_epoch():
    model, optimizer, state = basics()
    loader = DataLoader(ROWS, 20, shuffle=True)
    yield state
    while True:
        yield [descend(model, optimizer, batch) for batch in loader]


def reptile():
    model = nn.Linear(4, 4)
    scratch = copy.deepcopy(model)
    inner = SGD(scratch.parameters(), 0.1)
    yield {"model": model}
    while True:
        scratch.load_state_dict(model.state_dict())
        descend(scratch, inner)
        descend(scratch, inner)
        for own, adapted in zip(model.parameters(), scratch.parameters(), strict=True):
            own.data.lerp_(adapted.data, 0.5)
        yield


def a_new_optimizer_for_each_round():
    model = nn.Linear(4, 4)
    yield {"model": model}
    while True:
        optimizer = Adam(model.parameters())
        yield descend(model, optimizer), descend(model, optimizer)


def composed_schedules():
    model, optimizer, state = basics()
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    schedule = lr_scheduler.SequentialLR(optimizer, parts, [2])
    yield state | {"schedule": schedule}
    while True:
        yield descend(model, optimizer), schedule.step()


class Schedules:
    """As torchtitan's: one scheduler's state stands for all."""

    def __init__(self, optimizers):
        self._all = [lr_scheduler.LambdaLR(each, lambda n: 1 / (1 + n)) for each in optimizers]

    def each(self):
        return self._all

    def state_dict(self):
        return {"at": self._all[0].last_epoch}

    def load_state_dict(self, state):
        for scheduler in self.each():
            scheduler.last_epoch = state["at"]


def containers():
    stages = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
    optimizers = [Adam(stage.parameters()) for stage in stages]
    schedules = Schedules(optimizers)

    class Everything:
        def state_dict(self):
            return copy.deepcopy([optimizer.state_dict() for optimizer in optimizers])

        def load_state_dict(self, states):
            for optimizer, state in zip(optimizers, states, strict=True):
                optimizer.load_state_dict(state)

    yield {"model": stages, "optimizers": Everything(), "schedules": schedules}
    while True:
        for stage, scheduler in zip(stages, schedules.each(), strict=True):
            descend(stage, scheduler.optimizer)
            scheduler.step()
        yield


class Replaying:
    def __init__(self):
        self.loader = DataLoader(ROWS, 4, generator=torch.Generator())
        self.given = 0

    def __iter__(self):
        for batch in itertools.islice(self.loader, self.given, None):
            self.given += 1
            yield batch

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


def a_loader_of_ones_own():
    loader = Replaying()
    return loop_over(loader, loader=loader)


def a_saved_sampler():
    sampler = nw.data.RandomSampler(40, seed=0)
    loader = DataLoader(ROWS, 4, sampler=sampler, generator=torch.Generator())
    return loop_over(loader, sampler=sampler)


def a_state_dict_for_a_model():
    model, optimizer, _ = basics()
    yield {"model": nn.Identity(), "weights": model.state_dict(), "optimizer": optimizer}
    while True:
        yield descend(model, optimizer)


def our_loader_with_workers():
    loader = nw.DataLoader(ROWS, 4, num_workers=1)
    return loop_over(loader, loader=loader)


@pytest.mark.parametrize(
    "script",
    [
        leftovers,
        lambda: scaled(saved=True),
        lambda: scaled(enabled=False),
        frozen_teacher,
        plain_sgd_at_a_rate_of_the_step,
        evaluations,
        evaluation_that_goes_round,
        a_step_for_each_epoch,
        reptile,
        a_new_optimizer_for_each_round,
        composed_schedules,
        containers,
        a_loader_of_ones_own,
        a_saved_sampler,
        a_state_dict_for_a_model,
        our_loader_with_workers,
    ],
)
def test_a_correct_script_runs_and_resumes(script, tmp_path):
    expected = run(script, tmp_path / "whole")
    run(script, tmp_path / "broken", steps=4)
    torch.testing.assert_close(run(script, tmp_path / "broken"), expected, rtol=0, atol=0)


def test_two_checkpointers_may_share_a_run(tmp_path):
    (model, optimizer, first), (critic, other, second) = basics(), basics()
    schedule = second["schedule"] = lr_scheduler.StepLR(other, 1)
    loader = first["loader"] = nw.DataLoader(ROWS, 4)
    with nw.Checkpointer(tmp_path / "a", first) as a, nw.Checkpointer(tmp_path / "b", second) as b:
        for batch in loader:
            descend(model, optimizer, batch)
            descend(critic, other)
            schedule.step()
            a.step()
            b.step()
    assert a.steps == b.steps == 10
