"""Train small models in micro-batches, on however many ranks this is started with.

Rank 0 prints a JSON object: for each run a digest of its final state, and for each misuse what
every rank raised.
"""

import hashlib
import json
import os
import random
import sys
import tempfile

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import netwright as nw
from netwright.parallel import _buckets

_buckets.BUCKET_BYTES = 2000  # so that these models fill several
_buckets.SMALL_BYTES = 4000  # and some of those are split among the ranks


class Samples(torch.utils.data.Dataset):
    """In steps of six batches of four, an epoch ends on a step of two."""

    def __len__(self):
        return 55

    def __getitem__(self, index):
        ids = torch.randint(50, (5,), generator=torch.Generator().manual_seed(index))
        return ids, torch.tensor(index % 7) + torch.rand(())


class Net(nn.Module):
    def __init__(self, table=nn.Embedding, *, sparse=False, tied=False, recompute=None):
        super().__init__()
        self.table = table(50, 13, sparse=sparse)
        self.frozen = nn.Linear(13, 13).requires_grad_(False)
        self.block = nn.Sequential(
            nn.Linear(13, 37), nn.BatchNorm1d(37), nn.GELU(), nn.Dropout(0.3), nn.Linear(37, 13)
        )
        self.sometimes = nn.Linear(13, 13)
        self.never = nn.Linear(3, 3)
        self.head = nn.Linear(13, 50)
        self.recompute = recompute
        if tied:
            self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.frozen(self.table(ids).mean(1))
        if self.recompute is None:
            x = x + self.block(x)
        else:
            x = x + checkpoint(self.block, x, use_reentrant=self.recompute)
        if ids[0, 0] % 3 == 0:
            x = self.sometimes(x)
        return self.head(x).mean(1)


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Conv2d(5, 7, 3, padding=1)),
            nn.BatchNorm2d(7, momentum=None),
            nn.utils.spectral_norm(nn.Conv2d(7, 9, 3, padding=1)),
            nn.InstanceNorm2d(9, affine=True, track_running_stats=True),
            nn.Conv2d(9, 9, 3),
        )
        self.layers[-1].to(memory_format=torch.channels_last)

    def forward(self, ids):
        return self.layers(ids[:, :, None, None] * torch.randn(4, 4)).square().mean((1, 2, 3))


def plain(model):
    return model


def ddp(model, **options):
    return DistributedDataParallel(model, **options) if dist.is_initialized() else model


def fsdp(model, shape=(-1,), **options):
    if dist.is_initialized():
        shape = torch.empty(dist.get_world_size()).view(shape).shape
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
        fully_shard(model.block, mesh=mesh, **options)
        fully_shard(model, mesh=mesh, **options)
    return model


def backward(model, batch):
    ids, targets = batch
    loss = (model(ids).float() - targets - random.random() - np.random.rand()).square().mean()
    loss.backward()
    return loss


def twice(model, batch):
    return backward(model, batch) + backward(model, batch)


def clamped(model, batch):
    loss = backward(model, batch)
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.clamp_(-0.01, 0.01)
    return loss


def autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        loss = (model(batch[0]) - batch[1]).square().mean()
    loss.backward()
    return loss


def loader():
    return nw.DataLoader(Samples(), batch_size=4, shuffle=True, seed=1, micro_batches=6)


def train(make=Net, wrap=plain, body=backward, optimizer=torch.optim.AdamW, **options):
    torch.manual_seed(0)
    bare = make()
    model = wrap(bare)
    optimizer = optimizer(model.parameters(), lr=0.01)
    history = []
    for step in loader().batches(7):
        losses = [body(model, batch) for batch in nw.accumulate(model, step)]
        history += step.sum(losses), nw.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad(**options)
    return digest([*history, *bare.state_dict().values()])


def scaled(wrap):
    torch.manual_seed(0)
    model = wrap(bare := Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-40)
    for step in loader().batches(7):
        for ids, targets in nw.accumulate(model, step):
            scaler.scale((model(ids) - targets).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert 1 < scaler.get_scale() < 2.0**127
    return digest(bare.state_dict().values())


def digest(tensors):
    found = hashlib.sha256()
    for tensor in tensors:
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        assert whole.isfinite().all()
        found.update(whole.double().contiguous().numpy().tobytes())
    return found.hexdigest()


def sgd(parameters, lr):
    return torch.optim.SGD(parameters, lr)


def hybrid(model):
    return fsdp(model, (2 if ranks() % 2 == 0 else 1, -1))


# Runs whose names have the same first word end on the same bits.
RUNS = {
    "dense plain": train,
    "dense ddp": lambda: train(wrap=ddp),
    "dense ddp static": lambda: train(wrap=lambda m: ddp(m, static_graph=True)),
    "dense fsdp": lambda: train(wrap=fsdp),
    "dense hsdp": lambda: train(wrap=hybrid),
    "dense fsdp foreach": lambda: train(
        wrap=fsdp, optimizer=lambda p, lr: torch.optim.AdamW(p, lr, foreach=True)
    ),
    "zeroed plain": lambda: train(set_to_none=False),
    "zeroed fsdp": lambda: train(wrap=fsdp, set_to_none=False),
    "tied ddp": lambda: train(lambda: Net(tied=True), ddp),
    "tied fsdp": lambda: train(lambda: Net(tied=True), fsdp),
    "sparse torch": lambda: train(lambda: Net(sparse=True), ddp, optimizer=sgd),
    "sparse-and-dense": lambda: train(lambda: Net(sparse=True, tied=True), optimizer=sgd),
    "recomputed ddp": lambda: train(lambda: Net(recompute=False), ddp),
    "recomputed fsdp": lambda: train(lambda: Net(recompute=False), fsdp),
    "reentrant": lambda: train(lambda: Net(recompute=True), ddp),
    "two-backwards ddp": lambda: train(wrap=ddp, body=twice),
    "two-backwards fsdp": lambda: train(wrap=fsdp, body=twice),
    "edited": lambda: train(wrap=ddp, body=clamped),
    "autocast ddp": lambda: train(wrap=ddp, body=autocast),
    "autocast fsdp": lambda: train(wrap=fsdp, body=autocast),
    "scaler ddp": lambda: scaled(ddp),
    "scaler fsdp": lambda: scaled(fsdp),
    "images": lambda: train(Images, ddp),
    "fused": lambda: train(optimizer=lambda p, lr: torch.optim.AdamW(p, lr, fused=True)),
}
SLOW_RUNS = {
    "compiled": lambda: train(wrap=lambda model: torch.compile(ddp(model))),
    "our-table": lambda: train(lambda: Net(nw.Embedding, sparse=True), ddp, optimizer=sgd),
    "bfloat16 ddp": lambda: train(lambda: Net().bfloat16(), ddp),
    "bfloat16 fsdp": lambda: train(lambda: Net().bfloat16(), fsdp),
}
for kind in "Adam", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop":
    for wrap in plain, fsdp:
        SLOW_RUNS[f"{kind} {wrap.__name__}"] = lambda kind=kind, wrap=wrap: train(
            wrap=wrap, optimizer=getattr(torch.optim, kind)
        )
GROUP_RUNS = {
    "mixed-precision": lambda: train(
        wrap=lambda m: fsdp(m, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)),
        make=lambda: without_norm(Net()),
    )
}


def without_norm(model):
    del model.block[1]
    return model


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def two_steps(loop, make=Net, optimizer=torch.optim.AdamW, first=None):
    torch.manual_seed(0)
    model = make()
    optimizer = optimizer(model.parameters())
    for step, body in zip(loader(), [first, loop], strict=False):
        (body or loop)(model, step)
        optimizer.step()


def whole(model, step):
    for batch in nw.accumulate(model, step):
        backward(model, batch)


def last_rank_breaks(model, step):
    for batch in nw.accumulate(model, step):
        backward(model, batch)
        if dist.get_rank() == ranks() - 1:
            break


def part_of_the_model(model, step):
    for batch in nw.accumulate(model.block, step):
        backward(model, batch)


def once_more(model, step):
    whole(model, step)
    backward(model, next(iter(step)))


def clipped_by_torch(model, step, **options):
    whole(model, step)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, **options)


def warmed_up(model, step):
    model.head(torch.ones(13) * dist.get_rank()).sum().backward()
    whole(model, step)


def with_counter():
    model = Net()
    model.block.register_buffer("seen", torch.zeros(()))
    if dist.get_rank() == 1:
        model.block.register_forward_hook(lambda block, *_: block.seen.data.add_(1) * 0 + _[-1])
    return model


def seeded_by_rank():
    torch.manual_seed(dist.get_rank())
    return Net()


def at_other_steps():
    steps = iter(loader())
    step = [next(steps), next(steps)][min(dist.get_rank(), 1)]
    torch.manual_seed(0)
    whole(Net(), step)


def in_own_directories():
    with tempfile.TemporaryDirectory() as folder, nw.Checkpointer(folder, {"log": {}}):
        pass


MISUSES = {
    "break": lambda: two_steps(last_rank_breaks, first=whole),
    "no accumulate": lambda: two_steps(lambda model, step: [backward(model, b) for b in step]),
    "after accumulate": lambda: two_steps(once_more),
    "after accumulate, sharded": lambda: two_steps(once_more, lambda: fsdp(Net())),
    "before accumulate": lambda: two_steps(warmed_up),
    "part of the model": lambda: two_steps(part_of_the_model),
    "buffer": lambda: two_steps(whole, with_counter),
    "other weights": lambda: two_steps(whole, seeded_by_rank),
    "other steps": at_other_steps,
    "fused shards": lambda: two_steps(
        whole, lambda: fsdp(Net()), lambda p: torch.optim.AdamW(p, fused=True)
    ),
    "factored shards": lambda: two_steps(whole, lambda: fsdp(Net()), torch.optim.Adafactor),
    "torch's norm": lambda: two_steps(clipped_by_torch, lambda: fsdp(Net())),
    "torch's norms": lambda: two_steps(
        lambda *args: clipped_by_torch(*args, foreach=True), lambda: fsdp(Net())
    ),
    "own directories": in_own_directories,
    "short sum": lambda: two_steps(lambda _, step: step.sum([1] * (len(step) - dist.get_rank()))),
}


def raised(misuse):
    message = None
    try:
        misuse()
    except nw.NetwrightError as error:
        message = str(error)
    messages = [None] * ranks()
    dist.all_gather_object(messages, message)
    return messages


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    found = {}
    if sys.argv[1:] == ["slow"]:
        found |= {name: run() for name, run in SLOW_RUNS.items()}
    elif sys.argv[1:] == ["misuses"]:
        found |= {name: raised(misuse) for name, misuse in MISUSES.items()}
        found["afterwards"] = train()
    else:
        runs = RUNS | (GROUP_RUNS if dist.is_initialized() else {})
        found |= {name: run() for name, run in runs.items()}
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(json.dumps(found))
    if dist.is_initialized():
        dist.destroy_process_group()
