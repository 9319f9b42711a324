"""Programs that hold their state in many ways end, killed and resumed, as they do unbroken."""

import copy
import multiprocessing
import random
import signal
import time
from collections import defaultdict, deque, namedtuple
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import swa_utils

import netwright as nw
from netwright._state._kinds import _slots
from netwright.errors import ArchiveError, CheckpointError
from netwright.parallel import _rng
from tests.compare import assert_same

PROGRAMS = []
Pair = nw.register_class(namedtuple("Pair", "left right"), name="tests.run_state.Pair")


@nw.register_class(name="tests.run_state.Record")
class Record:
    def __init__(self, total):
        self.total, self.count = total, 0


def program(build):
    """A program is a generator: it yields its state, and after each step what to compare."""
    PROGRAMS.append(build)
    return build


def descend(function, optimizer, *, zero=True):
    if zero:
        optimizer.zero_grad()
    function(torch.randn(5, 3)).square().mean().backward()
    optimizer.step()


def layers():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 2))


@program
def deep_containers():
    gain, array, seen = nn.Parameter(torch.ones(3)), np.zeros(2), set()
    record, recent = Record(total := torch.zeros(())), deque(maxlen=2)
    rngs = torch.Generator().manual_seed(3), np.random.default_rng(3), random.Random(3)
    legacy, optimizer = np.random.RandomState(3), torch.optim.Adam([gain])
    held = [Pair(SimpleNamespace(gain=gain, rngs=rngs), {"a": (array, [record, recent, seen])})]
    step = yield {"optimizer": optimizer, "held": held, "legacy": legacy}
    while True:
        descend(gain.mul, optimizer)
        array += rngs[1].spawn(1)[0].random(2) + rngs[1].random() + legacy.randn()
        total += torch.rand((), generator=rngs[0]) + rngs[2].gauss(0, 1)
        record.count += 1
        recent.append(step)
        seen.add(step)
        step = yield [gain, array, total, record.count, recent, seen]


@program
def objects_that_are_replaced_or_swapped():
    model, zero = layers(), torch.zeros(2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    front, back = torch.zeros(1), torch.ones(1)
    log = {"best": model.state_dict(), "a": zero, "b": zero, "pair": [front, back]}
    step = yield {"model": model, "optimizer": optimizer, "log": log}
    while True:
        descend(model, optimizer)
        if step == 1:
            log["best"] = copy.deepcopy(model.state_dict())
        log["a"], log["b"] = log["a"] + 1, log["b"] - 1
        log["pair"].reverse()
        log["pair"][0] += step
        step = yield [model.state_dict(), log, zero, front, back]


@program
def lists_of_models_and_gradients_left_by_another_loss():
    models = [layers(), nn.Linear(2, 1)]
    optimizers = tuple(torch.optim.AdamW(model.parameters()) for model in models)
    yield {"optimizers": optimizers, "nets": {"all": models}}
    while True:
        descend(nn.Sequential(*models), optimizers[0])
        descend(lambda x: models[1](x[:, :2]), optimizers[1], zero=False)
        yield [model.state_dict() for model in models]


@program
def zeroed_and_sparse_gradients():
    table, rare = nn.Embedding(9, 2, sparse=True), nn.Linear(3, 1)
    sparse, dense = torch.optim.SGD(table.parameters(), 0.1), torch.optim.AdamW(rare.parameters())
    step = yield {"table": table, "rare": rare, "sparse": sparse, "dense": dense}
    while True:
        table(torch.randint(9, (4,))).square().sum().backward()
        if not step:
            rare(torch.ones(3)).backward()
        sparse.step(), dense.step(), dense.zero_grad(set_to_none=False)
        step = yield [table.weight, rare.weight]


class Mixed(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            fresh = {"sums": [torch.zeros(3).double()], "codes": torch.zeros(3).char(), "rule": "x"}
            state = self.state[parameter] = self.state[parameter] or fresh
            state["sums"][0] += parameter.grad / 3
            state["codes"] += 1
            parameter -= 0.01 * state["sums"][0]


@program
def optimizer_state_of_other_dtypes():
    weight = nn.Parameter(torch.ones(3, dtype=torch.float16))
    yield {"weight": weight, "optimizer": (optimizer := Mixed([weight]))}
    while True:
        descend(weight.mul, optimizer)
        yield [weight, optimizer.state[weight]]


@program
def freezing_modes_and_new_groups():
    model = layers()
    model[0].requires_grad_(False)
    rate = torch.tensor(0.1)
    optimizer = torch.optim.Adam(model[3].named_parameters("head"), rate)
    group = optimizer.param_groups[0]
    step = yield {"model": model, "optimizer": optimizer}
    while True:
        if step == 1:
            model[0].requires_grad_(True), model[3].bias.requires_grad_(False), model[1].eval()
            optimizer.add_param_group({"params": model[0].named_parameters("body"), "lr": 0.5})
        rate *= 0.9
        group["eps"] *= 10
        descend(model, optimizer)
        step = yield model.state_dict()


class Learner:
    def __init__(self, **parts):
        vars(self).update(parts)

    def state_dict(self):
        return {name: part.state_dict() for name, part in vars(self).items()}

    def load_state_dict(self, saved):
        for name, part in vars(self).items():
            part.load_state_dict(saved[name])


@program
def accumulation_inside_an_object_of_ones_own():
    learner = Learner(model=(model := layers()), optimizer=torch.optim.Adam(model.parameters()))
    step = yield {"learner": learner}
    while True:
        model(torch.randn(5, 3)).square().mean().backward()
        if step % 2:
            learner.optimizer.step(), learner.optimizer.zero_grad()
            model[0].requires_grad_(False)
        step = yield model.state_dict()


@program
def state_that_modules_hide():
    model = nn.Module()
    model.register_buffer("queue", torch.zeros(2), persistent=False)
    model.register_buffer("count", torch.zeros(()), persistent=False)
    model.noise = torch.Generator().manual_seed(1)
    kinds = torchmetrics.classification
    model.scores = torchmetrics.MetricCollection([kinds.BinaryAccuracy(), kinds.BinaryRecall()])
    yield {"model": model, "all": (values := torchmetrics.CatMetric())}
    while True:
        model.queue += torch.rand(2, generator=model.noise)
        model.count.data += 1
        model.scores.update(torch.rand(9), torch.randint(2, (9,)))
        values.update(torch.rand(2))
        yield [model.queue, model.count, model.scores.compute(), values.compute()]


class Noise:
    """A helper of the user's, which has no state dict."""

    def __init__(self):
        self.sources = [{"numpy": np.random.default_rng(1)}, (random.Random(1),)]
        self.draws, self.total = np.float32(0), np.zeros(1)

    def __call__(self):
        self.draws += 1
        self.total += self.sources[0]["numpy"].random() + self.sources[1][0].random()
        return self.total.item() / self.draws


class Forgetful(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("mean", torch.zeros(3000), persistent=False)
        self.register_buffer("first", None)
        self.register_buffer("history", torch.zeros(0))
        self._calls = 0
        self.hidden = self.blank = torch.zeros(3)
        self.recent = deque(maxlen=2)
        self.by_sign = defaultdict(int)
        self.helpers = [lambda: 0, Noise()]
        self.teachers = [nn.BatchNorm1d(3)]
        self.transposed = self.weight.t()

    def forward(self, inputs):
        self._calls += 1
        if self._calls == 2:
            self.register_buffer("cache", inputs.mean(0), persistent=False)
            self.late = random.Random(self._calls)
            self.first = inputs.sum(0)
        if self._calls > 2:
            inputs = inputs + self.cache + self.late.random() + self.first
        self.mean.data[-3:] += inputs.mean(0)
        self.history = torch.cat([self.history, inputs[0]])
        self.recent.append(inputs.min().item())
        self.by_sign[bool(inputs.sum() > 0)] += 1
        self.teachers[0](inputs)
        shift = sum(self.recent) + self.helpers[1]() + self.by_sign[True] + self.history.mean()
        shift = shift + self.mean[-3:] + self.teachers[0].running_mean + self.blank
        self.hidden = torch.tanh(super().forward(inputs + shift) + self.hidden.detach()).mean(0)
        return self.hidden + inputs @ self.transposed / self._calls


@program
def attributes_at_any_depth():
    model = Forgetful()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    yield {"model": model, "optimizer": optimizer}
    while True:
        descend(model, optimizer)
        yield [model.state_dict(), model.hidden.detach()]


class Steered(nn.Linear):
    """It makes a generator for each device, and is steered by a list, as a LightningModule."""

    def __init__(self):
        super().__init__(3, 1)
        self.generators, self.losses = {}, []

    def training_step(self, inputs):
        generator = self.generators.setdefault(inputs.device, torch.Generator())
        loss = self(inputs).square().mean() * torch.rand((), generator=generator)
        self.losses.append(loss.item())
        return loss / max(self.losses)


@program
def generators_by_device_and_lists_that_steer():
    optimizer = torch.optim.SGD((model := Steered()).parameters(), 0.1)
    yield {"model": model, "optimizer": optimizer}
    while True:
        descend(model.training_step, optimizer)
        yield [model.state_dict(), model.losses]


class Sharp(torch.optim.Optimizer):
    """As sharpness-aware minimisation is written: its state dict lacks the base's moments."""

    def __init__(self, parameters):
        super().__init__(parameters, {"rho": 0.05})
        self.base = torch.optim.Adam(self.param_groups)
        self.param_groups = self.base.param_groups

    def step(self):
        self.param_groups[0]["lr"] *= 0.9
        self.base.step()


class Slow(torch.optim.Optimizer):
    """As Lookahead is written: it passes on the state dict of the optimizer in it."""

    def __init__(self, optimizer):
        self.optimizer, self.param_groups = optimizer, optimizer.param_groups
        self.state, self.defaults, self._count = defaultdict(dict), optimizer.defaults, 0
        self.zero_grad = optimizer.zero_grad

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)

    def step(self):
        self.optimizer.step()
        self._count += 1
        for fast in self.param_groups[0]["params"] if self._count % 2 == 0 else ():
            slow = self.state[fast].setdefault("slow", torch.zeros_like(fast))
            fast.data.copy_(slow.lerp_(fast.data, 0.5))


@program
def optimizers_inside_optimizers():
    model = layers()
    optimizers = Sharp(model[0].parameters()), Slow(torch.optim.Adam(model[3].parameters()))
    yield {"model": model, "optimizers": optimizers}
    while True:
        for optimizer in optimizers:
            descend(model, optimizer)
        yield model.state_dict()


@program
def averages_scalers_and_reparametrised_layers():
    model = nn.Sequential(
        parametrizations.weight_norm(nn.Linear(3, 3)),
        nn.utils.spectral_norm(nn.Linear(3, 3)),
        parametrizations.orthogonal(nn.Linear(3, 3)),
        nn.Linear(3, 3),
        nn.LazyLinear(2),
    )
    average = swa_utils.AveragedModel(model[0], multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    scheduler = swa_utils.SWALR(optimizer, 0.1, anneal_epochs=4)
    step = yield {"all": (model, average, optimizer, scaler, scheduler)}
    while True:
        if step:  # so that the first checkpoint finds the lazy layer still empty
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(5, 3)).square().mean()).backward()
            scaler.step(optimizer), scaler.update(), scheduler.step()
            average.update_parameters(model[0])
        if step in (2, 4):
            prune.l1_unstructured(model[3], "weight", 0.2)
        step = yield [model.state_dict(), average.state_dict(), scaler.state_dict()]


@program
def tensors_that_are_registered_on_the_way():
    model = layers()
    model.total = None
    model.register_parameter("shift", None)
    optimizer = torch.optim.Adam(model.parameters())
    step = yield {"model": model, "optimizer": optimizer}
    while True:
        if step == 1:
            del model.total
            model.register_buffer("total", torch.zeros(2, dtype=torch.int64))
            model.shift, model[2].gain = nn.Parameter(torch.randn(2)), nn.Parameter(torch.randn(()))
            optimizer.add_param_group({"params": [model.shift, model[2].gain], "lr": 0.1})
        if step:
            descend(lambda x: model(x) * model[2].gain + model.shift, optimizer)
            model.total += step
        step = yield [model.state_dict(), [name for name, _ in model.named_parameters()]]


def run(folder, build, stops):
    for stop in stops:
        torch.manual_seed(0)
        steps = build()
        with suppress(KeyError), nw.Checkpointer(folder, next(steps), every=1) as checkpoints:
            while checkpoints.steps < stop:
                outcome = steps.send(checkpoints.steps)
                checkpoints.step()
            raise KeyError
    return outcome


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("build", PROGRAMS)
def test_a_resumed_program_ends_as_an_unbroken_one(tmp_path, build):
    assert_same(run(tmp_path / "killed", build, [1, 3, 4, 6]), run(tmp_path / "whole", build, [6]))
    files = (
        nw.load(tmp_path / name / "step-000000006.safetensors") for name in ("killed", "whole")
    )
    assert_same(*(file["netwright.layout"] for file in files))


def test_the_helpers_of_an_installed_model_are_restored(tmp_path, monkeypatch):
    monkeypatch.setattr(_slots, "_INSTALLED", (__file__,))
    resumed = run(tmp_path / "killed", attributes_at_any_depth, [2, 4])
    assert_same(resumed, run(tmp_path / "whole", attributes_at_any_depth, [4]))


def test_compile_never_shows_in_a_file_and_may_come_and_go(tmp_path):
    def build(*places):
        model = nn.Sequential(layers(), nn.Linear(2, 2))
        if "inner" in places:
            model[0][1] = torch.compile(model[0][1], backend="eager")
        model = torch.compile(model, backend="eager") if "outer" in places else model
        return {"model": model, "optimizer": torch.optim.Adam(model.named_parameters())}

    with nw.Checkpointer(tmp_path, first := build("inner", "outer")) as checkpoints:
        file = checkpoints.save()
    assert b"_orig_mod" not in (tmp_path / file).read_bytes()
    build()["model"].load_state_dict(nw.load(file, key="model"))
    for places in (), ("inner",), ("outer",):
        with nw.Checkpointer(tmp_path, state := build(*places)):
            assert_same(*([*s["model"].parameters()] for s in (state, first)))


def test_a_model_that_was_only_being_validated_resumes_in_training_mode(tmp_path):
    with nw.Checkpointer(tmp_path, {"model": (model := layers())}):
        model.eval()
    with nw.Checkpointer(tmp_path, {"model": (model := layers())}):
        assert all(module.training for module in model.modules())


def test_what_cannot_be_put_back_is_refused_or_reported(tmp_path):
    with nw.Checkpointer(tmp_path, {"x": np.zeros(2), "pool": [], "model": layers()}):
        pass
    with pytest.raises(CheckpointError, match=r"x: shape was \[2\], and is now \[3\]"):
        nw.Checkpointer(tmp_path, {"x": np.zeros(3), "pool": [], "model": layers()}).__enter__()
    state = {"x": np.zeros(2), "pool": [], "model": layers()}
    with pytest.raises(ArchiveError, match="state_dict"), nw.Checkpointer(tmp_path, state):
        state["pool"].append(layers())  # a restart would have no module to load it into


@pytest.mark.parametrize(
    "grow",
    [
        lambda model: model.append(nn.Linear(2, 2)),
        lambda model: model.register_parameter("tied", model[0].weight),
        lambda model: parametrizations.weight_norm(model[3]),
    ],
)
def test_what_a_restart_cannot_add_to_a_model_is_reported_at_the_save(tmp_path, grow):
    with nw.Checkpointer(tmp_path, {"model": (model := layers())}) as checkpoints:
        grow(model)
        with pytest.warns(UserWarning, match="The run has (added|taken).* model"):
            checkpoints.save()
    with pytest.raises(CheckpointError, match="Unexpected key"):
        nw.Checkpointer(tmp_path, {"model": layers()}).__enter__()
    grow(rebuilt := layers())
    with nw.Checkpointer(tmp_path, {"model": rebuilt}, amend=["model"]):
        assert_same(rebuilt.state_dict(), model.state_dict())


def test_the_generators_of_other_accelerators(monkeypatch):
    """No such device is at hand, so two CPU generators stand behind torch's functions."""
    xpu, mps = torch.Generator(), torch.Generator()
    for name in "is_initialized", "is_available", "device_count", "init":
        monkeypatch.setattr(torch.xpu, name, lambda: 1)
    monkeypatch.setattr(torch.xpu, "get_rng_state_all", lambda: [xpu.get_state()])
    monkeypatch.setattr(torch.xpu, "set_rng_state", lambda state, _: xpu.set_state(state))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", mps.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", mps.set_state)
    saved = _rng.capture()
    expected = [torch.rand(2, generator=generator) for generator in (xpu, mps)]
    _rng.restore(saved)
    assert_same([torch.rand(2, generator=generator) for generator in (xpu, mps)], expected)


def test_sigusr1_ends_a_run_unless_the_program_handles_it(tmp_path):
    def train():
        with nw.Checkpointer(tmp_path, {}) as checkpoints:
            signal.raise_signal(signal.SIGUSR1)
            checkpoints.step()

    with pytest.raises(SystemExit, match="143"):
        train()
    assert (tmp_path / "step-000000001.safetensors").exists()
    heard = []
    assert signal.signal(signal.SIGUSR1, lambda *_: heard.append(1)) == signal.SIG_DFL
    try:
        train()
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    assert heard == [1]


def test_a_forked_child_can_still_be_terminated(tmp_path):
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    with nw.Checkpointer(tmp_path, {}):
        (child := context.Process(target=lambda: (ready.set(), time.sleep(60)))).start()
        ready.wait()
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM
