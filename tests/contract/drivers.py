"""One small run, written for each driver of the life cycle.

A driver is `train(folder, run)`. It saves after every second step, calls `run.during` after the
backward pass of each step, and returns the model. `python -m tests.contract.drivers NAME FOLDERS
[STEP SIGNAL]` trains in each, and the last rank sends itself that signal within that step.
"""

import importlib
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

import netwright as nw

DRIVERS = ["checkpointer", "lightning", "trainer"]


@dataclass
class Run:
    """What a test may vary. `options` go to the Checkpointer, the callback or the Trainer."""

    steps: int = 8
    resume: bool = True
    keep: int = 2
    lr: float = 0.05
    options: dict = field(default_factory=dict)
    at: dict[int, Callable] = field(default_factory=dict)  # called with the model, in that step
    taken: list[int] = field(default_factory=list)  # the numbers of the steps, from 1

    def during(self, step, model):
        self.taken.append(step)
        if step in self.at:
            self.at[step](model)


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return {"inputs": torch.full((4,), index / 10) + torch.randn(4)}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 4)
        )

    def forward(self, inputs):
        return {"loss": (self.layers(inputs) - inputs).square().mean()}


def train(driver, folder, run=None):
    """Return the weights that a run ends on."""
    module = importlib.import_module(f"tests.contract.{driver}_driver")
    model = module.train(folder, run or Run())
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def main(driver, folders, step=0, name=""):
    def send(_):
        if int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
            os.kill(os.getpid(), signal.Signals[name])

    torch.set_num_threads(1)
    for folder in folders.split(os.pathsep):
        run = Run(at={int(step): send})
        weights = train(driver, folder, run)
        if not int(os.environ.get("RANK", 0)):
            nw.save({"weights": weights, "taken": run.taken}, f"{folder}.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
