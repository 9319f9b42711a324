"""A resume skips what follows a save in the loop's body, and runs again what precedes the loop."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import netwright as nw
from netwright.errors import CheckpointError
from tests.compare import assert_same


class KilledError(Exception):
    pass


class Clock:
    def state_dict(self):
        return {"now": time.perf_counter_ns()}

    def load_state_dict(self, state):
        pass


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor(self.rng.random(4), dtype=torch.float)


def train(folder, kill=None, *, options=None, counted=False, dropout=0.2, **places):
    """Three epochs of three steps. At each place, do the actions that its words name."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(dropout))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader = nw.DataLoader(Noisy(), 4, shuffle=True)
    validation = nw.DataLoader(range(4), 2)
    log = SimpleNamespace(epoch=0, count=0)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "log": log}
    state |= {"loaders": [loader, validation], "clock": Clock()}
    actions = {
        "save": lambda: checkpoints.save(),
        "best": lambda: checkpoints.save("best"),
        "schedule": scheduler.step,
        "count": lambda: setattr(log, "count", log.count + 1),
        "draw": lambda: torch.rand(()),
        "shrink": lambda: model[0].bias.data.mul_(0.9),
        "validate": lambda: (model.eval(), list(validation)),
        "rate": lambda: optimizer.param_groups[0].update(lr=0.1 / (1 + epoch)),
        "peek": lambda: next(iter(loader)),
    }

    def reach(place):
        for word in places.get(place, "").split():
            actions[word]()

    with nw.Checkpointer(folder, state, **options or {}) as checkpoints:
        reach("start")
        for epoch in range(log.epoch, 3) if counted else loader.epochs(3):
            model.train()
            reach("top")
            for batch in loader:
                if checkpoints.steps == kill:
                    raise KilledError
                model(batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                reach("before_step")
                checkpoints.step()
                reach("after_step")
            log.epoch = epoch + 1
            reach("end")
    return model.state_dict()


@pytest.mark.parametrize(
    ("script", "words", "saved"),
    [
        ({"end": "save schedule"}, r"save\(\) changes `optimizer` and `scheduler`", 4),
        ({"end": "save schedule", "counted": True}, "`scheduler`", 4),
        ({"end": "save count"}, "`log`", 4),
        ({"end": "save shrink"}, "`model`", 4),
        ({"end": "save draw"}, "RNG state of torch", 4),
        ({"before_step": "save schedule"}, "`scheduler`", 1),
        ({"after_step": "schedule"}, r"step\(\) changes `optimizer`", None),
    ],
)
def test_work_that_a_resume_would_skip_is_refused(tmp_path, script, words, saved):
    with pytest.raises(CheckpointError, match=words):
        train(tmp_path, **script)
    assert max((found.step for found in nw.checkpoints(tmp_path)), default=None) == saved
    train(tmp_path / "accepted", options={"exact": False}, **script)


def test_a_refused_run_goes_on_exactly_once_it_is_mended(tmp_path):
    with pytest.raises(CheckpointError, match="Step 4 was saved"):
        train(tmp_path / "run", end="save schedule")
    expected = train(tmp_path / "whole", end="schedule save")
    assert_same(train(tmp_path / "run", end="schedule save"), expected)


@pytest.mark.parametrize("work", ["schedule", "draw"])
def test_a_kill_before_the_refusal_skips_nothing(tmp_path, work):
    with pytest.raises(KilledError):
        train(tmp_path / "run", 3, end=f"save {work}")
    assert_same(train(tmp_path / "run", end=work), train(tmp_path / "whole", end=work))


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")  # after a last batch
@pytest.mark.parametrize(
    "script",
    [
        {"end": "schedule save validate"},
        {"end": "best schedule save"},
        {"end": "save draw", "dropout": 0},
        {"end": "save", "top": "rate"},
        {"end": "schedule save", "counted": True},
        {"top": "save rate"},
        {"after_step": "save", "end": "schedule"},
        {"start": "peek", "end": "schedule", "options": {"every": 1}},
        {"start": "peek peek", "end": "schedule", "options": {"every": 3}},
    ],
)
def test_a_correct_script_resumes_exactly(tmp_path, script):
    expected = train(tmp_path / "whole", **script)
    for kill in 3, 3, 7:
        with pytest.raises(KilledError):
            train(tmp_path / "run", kill, **script)
    assert_same(train(tmp_path / "run", **script), expected)


def test_a_fork_may_peek_after_an_epochs_last_batch(tmp_path):
    expected = train(tmp_path / "run", start="peek", options={"every": 3, "keep": None})
    first = nw.checkpoints(tmp_path / "run")[0].path
    assert_same(train(tmp_path / "fork", start="peek", options={"start_from": first}), expected)


def test_code_before_a_call_of_next_is_the_top_of_the_loop(tmp_path):
    loader = nw.DataLoader(range(4))
    with nw.Checkpointer(tmp_path, {"loader": loader, "log": (log := {})}) as checkpoints:
        batches = loader.batches(4)
        for step in range(4):
            log["step"] = step
            next(batches)
            checkpoints.step()
    assert checkpoints.steps == 4
