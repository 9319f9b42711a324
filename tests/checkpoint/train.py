"""A run with all that makes resuming hard: `python train.py FOLDER`, or under torchrun."""

import argparse
import contextlib
import os
import random
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import netwright as nw


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        noise = torch.randn(16) * random.random() + np.random.standard_normal()
        return torch.arange(16.0).mul(index).sin() + 0.1 * noise, index % 4, index


parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--every", type=int, default=1)
parser.add_argument("--pause", type=float, default=0.0)
parser.add_argument("--stop", type=int, help="save and leave at this step")
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--incremental", action="store_true")
args = parser.parse_args()

torch.set_num_threads(1)
rank, parallel = int(os.environ.get("RANK", 0)), "RANK" in os.environ
if parallel:
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 101), nn.GELU(), nn.Dropout(0.3), nn.Linear(101, 4))
if args.fsdp:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model)
elif parallel:
    model = nn.parallel.DistributedDataParallel(model)
torch.manual_seed(1 + rank), np.random.seed(rank), random.seed(rank)
loader = nw.DataLoader(Augmented(), 4, shuffle=True, seed=0, num_workers=args.workers)
optimizer = torch.optim.AdamW(model.parameters())
per_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
per_epoch = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
log = {"seen": [], "loss": 0.0}
state = {"model": model, "optimizer": optimizer, "loader": loader, "log": log}
state |= {"per_step": per_step, "per_epoch": per_epoch}
table = own_rows = torch.zeros(6000, 16)  # of which each step changes a few rows
if args.fsdp:
    from torch.distributed.tensor import Shard, distribute_tensor

    table = distribute_tensor(table, model[0].weight.device_mesh, [Shard(0)])
    own_rows = table.to_local()
state["table"] = table

with nw.Checkpointer(
    args.folder, state, every=args.every, incremental=args.incremental
) as checkpoints:
    for _ in loader.epochs(args.epochs):
        for inputs, targets, indices in loader:
            is_last = (loader.batch_index + 1) % 3 == 0
            can_wait = hasattr(model, "no_sync") and not is_last
            with model.no_sync() if can_wait else contextlib.nullcontext():
                loss = nn.functional.cross_entropy(model(inputs), targets)
                (loss * (1 + 0.1 * random.random() * np.random.random())).backward()
            if is_last:
                optimizer.step()
                optimizer.zero_grad()
                per_step.step()
            own_rows[torch.randint(len(own_rows), (300,))] += loss.item()
            log["loss"] += loss.item()
            log["seen"] += indices.tolist()
            time.sleep(args.pause)
            checkpoints.step()
            if not rank:
                print("step", checkpoints.steps, flush=True)
            if checkpoints.steps == args.stop:
                checkpoints.save()
                os._exit(0)
        per_epoch.step()
