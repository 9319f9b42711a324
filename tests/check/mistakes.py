"""A correct training script, and one mistake to put in: `python mistakes.py FOLDER [MISTAKE]`."""

import copy
import os
import random
import subprocess
import sys
import time

import numpy as np
import torch
from torch import nn

import netwright as nw

folder, mistake = [*sys.argv[1:], None][:2]
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
if mistake != "unseeded":
    torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 4))
average, scratch = torch.optim.swa_utils.AveragedModel(model), copy.deepcopy(model)
shadow = {name: value.clone() for name, value in model.state_dict().items()}
gain = nn.Parameter(torch.ones(4))
optimizer = torch.optim.AdamW([*model.parameters(), gain])
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1000 if mistake == "slow scheduler" else 3)
noise = np.random.default_rng(None if mistake == "unseeded noise" else 0)
kind = torch.utils.data.DataLoader if mistake == "torch loader" else nw.DataLoader
loader, validation = kind(torch.randn(56, 4), 8, shuffle=True), nw.DataLoader(torch.eye(4), 4)
log, spare = {"time": 0.0}, random.Random(0)
state = {"model": model, "gain": gain, "optimizer": optimizer, "scheduler": scheduler, "log": log}
state |= {"average": average, "shadow": shadow, "noise": noise, "validation": validation}
state["loader"] = loader
state.pop(str(mistake).removeprefix("slow ").removeprefix("torch "), None)
if "RANK" in os.environ:
    model = state["model"] = nn.parallel.DistributedDataParallel(model)
if mistake in ("hang", "crash"):
    sleeper = "import os, time; os.fork() or time.sleep(600)"  # it outlives its parent
    subprocess.run(
        ["env", sys.executable, "-c", sleeper, folder], start_new_session=True, check=True
    )

with nw.Checkpointer(folder, state, every=1000) as checkpoints:
    for _ in range(3) if mistake in ("torch loader", "range") else loader.epochs(3):
        printed = 0.0
        if mistake == "reseeding":
            torch.manual_seed(1)
        for index, batch in enumerate(loader):
            inputs = batch + noise.random() + (random.random() if mistake == "python" else 0)
            if mistake == "noise of one rank" and os.environ["RANK"] == "1":
                inputs += spare.random()
            if mistake == "clock":
                inputs += time.time() % 1
            loss = (gain * model(inputs) - batch).square().mean()
            loss.backward()
            count = index if mistake in ("enumerate", "torch loader") else loader.batch_index
            if count % 2:
                optimizer.step()
                optimizer.zero_grad()
            average.update_parameters(model)
            for value, now in zip(shadow.values(), model.parameters(), strict=True):
                value.lerp_(now.detach(), 0.1)
            printed += loss.item()
            log["time"] = time.time() * (mistake == "time")
            if mistake != "no step":
                checkpoints.step()
            if mistake == "late":
                gain.data *= 0.9
            if checkpoints.steps == 2 and mistake in ("hang", "crash"):
                print("the last words \x1b[31m")
                time.sleep(600) if mistake == "hang" else sys.exit(3)
        if mistake == "early save":
            checkpoints.save()
        scheduler.step()
        with torch.no_grad():
            for target, source in zip(scratch.parameters(), model.parameters(), strict=True):
                target.copy_(source)
            print(printed, [scratch(rows).sum() for rows in validation])
        if mistake == "last save":
            checkpoints.save()
if mistake != "no step":
    os.mkdir(f"{folder}-shipped")
