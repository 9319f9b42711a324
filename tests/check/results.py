"""A script that writes its results in every usual way, from its first line on."""

import os
import shutil
import sys
from pathlib import Path

if "--early" in sys.argv:
    Path("early.log").write_text("new")
    os.system("echo new > native")

import numpy as np
import safetensors.torch
import torch

import netwright as nw

torch.manual_seed(0)
model = torch.nn.Linear(2, 2)
with nw.Checkpointer("run", {"model": model}) as checkpoints:
    shutil.rmtree("plots", ignore_errors=True)
    os.makedirs("plots/new")
    while True:
        model.bias.data += 1
        torch.save(model.state_dict(), "torch.pt")
        safetensors.torch.save_file(model.state_dict(), "plain.safetensors")
        nw.save(model.state_dict(), "archive.safetensors")
        np.save("plots/new/bias.npy", model.bias.detach().numpy())
        with open("losses.csv", "a") as losses:
            losses.write("1\n")
        Path("link").write_text("through the link")
        shutil.copytree("plots", "draft")
        shutil.rmtree("best")
        os.rename("draft", "best")
        checkpoints.step()
        if checkpoints.steps == 2:
            sys.exit()
