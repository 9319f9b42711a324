"""A script that ends alike on any ranks, and one mistake to put in: `FOLDER WRAPPER [MISTAKE]`."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import netwright as nw

folder, wrapper, mistake = [*sys.argv[1:], None][:3]
dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(40, 37), nn.Dropout(), nn.Linear(37, 40))
model = fully_shard(model) if wrapper == "fsdp" else nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 0.1)
micro_batches = None if mistake == "plain batches" else 6
loader = nw.DataLoader(torch.randn(60, 40), 2, shuffle=True, micro_batches=micro_batches)
log = {"loss": 0.0, "steps": 0}
state = {"model": model, "optimizer": optimizer, "loader": loader, "log": log}
if mistake == "seed":
    torch.manual_seed(dist.get_rank())

with nw.Checkpointer(folder, state) as checkpoints:
    for index, step in enumerate(loader.batches(8)):
        noise = torch.rand(()) if mistake == "seed" else 0
        losses = []
        for batch in nw.accumulate(model, step) if micro_batches else [step]:
            losses.append((model(batch + noise) - batch).square().mean())
            losses[-1].backward()
        nw.clip_grad_norm_(model.parameters(), 0.01)
        if mistake == "average":
            loss = torch.stack(losses).detach().mean()
            dist.all_reduce(loss, dist.ReduceOp.AVG)
            log["loss"] = loss.item()
        elif micro_batches:
            log["loss"] = float(step.sum([loss.item() for loss in losses]))
        log["steps"] = index if mistake == "enumerate" else checkpoints.steps
        optimizer.step()
        optimizer.zero_grad()
        checkpoints.step()
