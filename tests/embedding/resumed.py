"""Alone or under torchrun: take some more steps of a checkpointed run with sharded tables."""

import itertools
import os
import sys

import torch
import torch.distributed as dist

import netwright as nw

SHAPES = {"flag": (2, 4), "item": (20_001, 16), "user": (30_001, 8), "tags": (10_003, 24)}

if "RANK" in os.environ:
    dist.init_process_group("gloo")
torch.manual_seed(0)
with torch.device("meta"):
    tables = nw.EmbeddingBagCollection(SHAPES, sparse=True, hashed=["user"])
*first, last = nw.embedding.shard(tables).parameters()
adam = nw.embedding.SparseAdam(first, lr=0.1)
adagrad = nw.embedding.SparseAdagrad([last], lr=0.1, rowwise=True)
loader = nw.DataLoader(range(200), batch_size=4, shuffle=True, micro_batches=6)
state = {"tables": tables, "adam": adam, "adagrad": adagrad, "loader": loader}

with nw.Checkpointer(sys.argv[1], state, every=1, keep=9, incremental=True) as checkpoints:
    for step in itertools.islice(loader, int(sys.argv[2])):
        tables.zero_grad()  # so checkpoints find gradients
        for batch in nw.accumulate(tables, step):
            ids = torch.stack([batch % 7, batch * 7919], 1)
            tables({name: ids % rows for name, (rows, _) in SHAPES.items()}).sin().sum().backward()
        adam.step()
        adagrad.step()
        checkpoints.step()
if dist.is_initialized():
    dist.destroy_process_group()
