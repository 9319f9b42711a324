"""A save or an exit may come anywhere between two updates, and the run still resumes exactly."""

from contextlib import suppress

import pytest
import torch

import netwright as nw
from tests.compare import assert_same


class KilledError(Exception):
    pass


def train(folder, where=None, at=None, *, leave=False, accumulation=1):
    """Save and die, or leave, at one place. The learning rate follows the count of steps."""

    def reach(place, step):
        if (place, step) != (where, at):
            return
        if leave:
            raise SystemExit(0)
        checkpoints.save()
        raise KilledError

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.2))
    optimizer = torch.optim.Adam(model.parameters())
    loader = nw.DataLoader(torch.randn(12, 4), 4, shuffle=True)
    validation = nw.DataLoader(torch.randn(4, 4), 4)
    state = {"model": model, "optimizer": optimizer, "loader": loader, "validation": validation}
    with suppress(KilledError, SystemExit), nw.Checkpointer(folder, state) as checkpoints:
        for _ in loader.epochs(3):
            for batch in loader:
                number = checkpoints.steps + 1
                reach("top", number)
                model(batch).square().mean().backward()
                if number % accumulation == 0:
                    optimizer.param_groups[0]["lr"] = 0.1 / number
                    optimizer.step()
                    optimizer.zero_grad()
                reach("before step", number)
                checkpoints.step()
                reach("after step", number)
            list(validation)
            reach("after validation", checkpoints.steps)
    return model.state_dict(), checkpoints.steps


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("leave", [False, True], ids=["save", "exit"])
@pytest.mark.parametrize("where", ["top", "before step", "after step", "after validation"])
def test_no_step_and_no_batch_is_lost(tmp_path, where, leave, accumulation):
    expected = train(tmp_path / "whole", accumulation=accumulation)
    for at in (3, 6) if where == "after validation" else (1, 3, 4):
        train(folder := tmp_path / str(at), where, at, leave=leave, accumulation=accumulation)
        assert nw.load(folder, key="netwright")["steps"] == at - (where == "top")
        assert_same(train(folder, accumulation=accumulation), expected)


def test_batches_left_over_from_an_accumulation_are_no_step(tmp_path):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with nw.Checkpointer(tmp_path, {"model": model, "optimizer": optimizer}) as checkpoints:
        for number in range(1, 8):
            model(torch.ones(1)).backward()
            if number % 3 == 0:
                optimizer.step()
                checkpoints.step()
        assert checkpoints.save().endswith("step-000000002.safetensors")


def test_without_an_optimizer_a_batch_is_a_step(tmp_path):
    loader = nw.DataLoader(range(9), 3)
    with nw.Checkpointer(tmp_path, {"loader": loader}) as checkpoints:
        for number, _ in enumerate(loader, 1):
            assert checkpoints.save().endswith(f"{number}.safetensors")
            checkpoints.step()
