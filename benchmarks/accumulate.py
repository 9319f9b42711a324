"""A step with `nw.accumulate`, beside a plain accumulation loop and DDP with `no_sync`."""

import copy
import json
import os
import subprocess
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import netwright as nw
from benchmarks.harness import interleave, publish
from examples.small_gpt import GPT, LENGTH
from netwright.parallel._shares import share
from netwright.parallel._tree import nodes_within

MICRO_BATCHES = 8
# Width, layers, rows in a micro-batch, and rounds of timing.
MODELS = {"small": (64, 2, 4, 101), "large": (512, 4, 4, 7)}


def loss_of(model, ids):
    logits = model(ids[:, :-1], torch.arange(LENGTH).expand(len(ids), -1))
    return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


def measure(width: int, layers: int, rows: int, rounds: int) -> dict[str, float]:
    torch.manual_seed(0)
    ids = torch.randint(256, (rows * MICRO_BATCHES, LENGTH + 1))
    (step,) = nw.DataLoader(ids, batch_size=rows, micro_batches=MICRO_BATCHES)
    model = GPT(width, layers)
    peer = copy.deepcopy(model)
    if dist.is_initialized():
        peer = DistributedDataParallel(peer, gradient_as_bucket_view=True)
    optimizer, peers_optimizer = (torch.optim.AdamW(m.parameters()) for m in (model, peer))

    def ours() -> None:
        for batch in nw.accumulate(model, step):
            loss_of(model, batch).backward()
        nw.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def theirs() -> None:
        for number, batch in enumerate(step, 1):
            with peer.no_sync() if dist.is_initialized() and number < len(step) else nullcontext():
                (loss_of(peer, batch) / len(step)).backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        peers_optimizer.step()
        peers_optimizer.zero_grad()

    before = dist.barrier if dist.is_initialized() else None
    seconds = interleave({"peer": theirs, "ours": ours}, rounds=rounds, warmup=2, before=before)
    return seconds | {"parameters": sum(parameter.numel() for parameter in model.parameters())}


def on_ranks(ranks: int) -> dict[str, dict[str, float]]:
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *(torchrun if ranks > 1 else []), "-m", "benchmarks.accumulate", "-"]
    return json.loads(subprocess.check_output(command))


def step_times() -> None:
    rows = [
        {
            "Model": f"{name}, {found['parameters'] / 1e6:.3g} million parameters",
            "Ranks": ranks,
            "PyTorch, ms": found["peer"] * 1e3,
            "netwright, ms": found["ours"] * 1e3,
            "Our time over PyTorch's": found["ours"] / found["peer"],
        }
        for ranks in (1, 2, 4)
        for name, found in on_ranks(ranks).items()
    ]
    publish(
        "accumulate-1-step",
        title="A training step",
        method=f"""The GPT of `examples/small_gpt.py`, in {MICRO_BATCHES} micro-batches of 256
        tokens, with clipping and AdamW. On one rank the peer is a plain
        accumulation loop; on more it is DDP with `no_sync` and `gradient_as_bucket_view`. Each
        rank has one thread and talks over gloo, and four ranks share the two cores.""",
        rows=rows,
        packages=["torch"],
    )


def bytes_sent() -> None:
    rows = []
    for size, ranks in (8, 2), (8, 4), (12, 3), (512, 64), (512, 63), (512, 56):
        sums = [len(nodes_within(size, share(size, rank, ranks))) for rank in range(ranks)]
        sent = (max(sums) + 1) * (ranks - 1) / ranks
        ring = 2 * (ranks - 1) / ranks
        rows.append(
            {
                "Micro-batches": size,
                "Ranks": ranks,
                "Ring all-reduce, gradients": ring,
                "netwright, gradients": sent,
                "Ring all-reduce, ms": ring * 4 / 50 * 1e3,
                "netwright, ms": sent * 4 / 50 * 1e3,
            }
        )
    publish(
        "accumulate-2-bytes",
        title="Bytes sent",
        method="""Worked out, not measured: what the busiest rank sends in a step, in multiples of
        the gradients' size, and how long that takes for a billion float32 parameters at 50 GB/s
        for each GPU. Most of it can overlap the last backward pass. A rank sends one partial sum
        for each node of the tree that its micro-batches span: one, if the number of ranks is a
        power of two that divides them. The times count all traffic at the network's speed; NCCL's
        all-reduce does better where GPUs share a machine and not each has a network card.""",
        rows=rows,
        packages=[],
    )


if __name__ == "__main__" and sys.argv[1:]:
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    results = {name: measure(*settings) for name, settings in MODELS.items()}
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(results))
    if dist.is_initialized():
        dist.destroy_process_group()
elif __name__ == "__main__":
    step_times()
    bytes_sent()
