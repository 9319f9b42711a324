"""Under torchrun: state that differs among ranks resumes on each. `python ranks.py FOLDER`."""

import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import netwright as nw
from netwright.parallel._internal import Group

CPU = torch.device("cpu")
WRAPPERS = {
    "apart": lambda model: model,
    "ddp": lambda model: nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True),
    "flat": lambda model: FullyShardedDataParallel(model, device_id=CPU),
    "flat-named": lambda m: FullyShardedDataParallel(m, device_id=CPU, use_orig_params=True),
    "fsdp2": fully_shard,
}


def train(folder, wrap, stop):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 2)))
    first, *others = model.parameters()
    optimizer = torch.optim.Adam([first])
    torch.manual_seed(dist.get_rank())
    state = {"model": model, "optimizer": optimizer}
    with suppress(KeyError), nw.Checkpointer(folder, state, every=stop) as checkpoints:
        while checkpoints.steps < stop:
            model(torch.randn(4, 3)).square().mean().backward()
            if checkpoints.steps % 2:
                optimizer.step()
                optimizer.zero_grad()
            if checkpoints.steps == 1 and others:
                optimizer.add_param_group({"params": others})
            checkpoints.step()
        raise KeyError
    return [getattr(t, "_local_tensor", t).tolist() for t in (first, *others, *model.buffers())]


dist.init_process_group("gloo", timeout=timedelta(hours=3))
assert Group().handle._get_backend(CPU).options._timeout == timedelta(hours=3)
for name, wrapper in WRAPPERS.items():
    root = Path(sys.argv[1], name)
    train(root / "killed", wrapper, 5)
    assert train(root / "killed", wrapper, 8) == train(root / "whole", wrapper, 8), name

# Adam's first step leaves equal weights where only the gradients' sizes differ.
for is_resumed in False, True:
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.Adam([weight], eps=0)
    with nw.Checkpointer(Path(sys.argv[1], "moments"), {"w": weight, "optimizer": optimizer}):
        if not is_resumed:
            weight.grad = torch.full((2,), 2.0 ** dist.get_rank())
            optimizer.step()
    assert round(10 * optimizer.state[weight]["exp_avg"][0].item()) == 2 ** dist.get_rank()
dist.destroy_process_group()
