"""A training step of sharded tables beside TorchRec's, on 2 and 4 gloo ranks.

TorchRec asks for CUDA's FBGEMM, so install it with `pip install --no-deps torchrec==1.9.*`.
"""

import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan

import netwright as nw
from benchmarks.embedding import CRITEO, HUGE_PAGES, KEEP_MEMORY, draw
from benchmarks.harness import interleave, peak_memory, publish

WIDTH = 64
ROWS = [min(rows, 500_000) for rows in CRITEO]
SHAPES = {f"table{number}": (rows, WIDTH) for number, rows in enumerate(ROWS)}
BATCHES = [(256, 1), (1024, 1), (4096, 1), (1024, 10)]  # a rank's bags, and the ids in each
TURNS = 4


def sharded(shapes: dict):
    with torch.device("meta"):
        tables = nw.EmbeddingBagCollection(shapes, mode="sum", sparse=True)
    nw.embedding.shard(tables)
    return tables, nw.embedding.SparseAdagrad(tables.parameters(), rowwise=True)


def ours(tables, optimizer, batches: list[dict], upstream: torch.Tensor):
    def run() -> None:
        for ids in batches:
            tables(ids).backward(upstream)
            optimizer.step()
            optimizer.zero_grad()

    return run


def accumulated(tables, optimizer, batches: list[dict], upstream: torch.Tensor):
    """Each rank's batch is one micro-batch of the step."""
    ranks = dist.get_world_size()
    loader = nw.DataLoader(range(TURNS * ranks), micro_batches=ranks)

    def run() -> None:
        for step, ids in zip(loader, batches, strict=True):
            for _ in nw.accumulate(tables, step):
                tables(ids).backward(upstream)
            optimizer.step()
            optimizer.zero_grad()

    return run


def torchrec_tables():
    """Return whole tables dealt to the ranks by size, with the update fused into backward."""
    configs = [
        torchrec.EmbeddingBagConfig(rows, width, name, feature_names=[name])
        for name, (rows, width) in SHAPES.items()
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, tables.parameters(), {"lr": 0.01})
    ranks = dist.get_world_size()
    sharder = EmbeddingBagCollectionSharder()
    places = {
        name: table_wise(rank=number % ranks, compute_kernel="fused")
        for number, name in enumerate(sorted(SHAPES, key=SHAPES.get))
    }
    plan = construct_module_sharding_plan(tables, places, sharder, ranks, ranks, "cpu")
    return DistributedModelParallel(
        tables, device=torch.device("cpu"), plan=ShardingPlan({"": plan}), sharders=[sharder]
    )


def theirs(tables, batches: list[dict], upstream: torch.Tensor):
    bags, length = batches[0]["table0"].shape
    lengths = torch.full((len(SHAPES) * bags,), length, dtype=torch.int32)
    joined = [torch.cat([*ids.values()]).view(-1) for ids in batches]

    def run() -> None:
        for ids in joined:
            tables(KeyedJaggedTensor([*SHAPES], ids, lengths=lengths)).values().backward(upstream)

    return run


def inputs(bags: int, length: int, shapes: dict = SHAPES) -> tuple[list[dict], torch.Tensor]:
    """Return this rank's batches, with the same hot ids as other ranks', and a gradient."""
    rng = np.random.default_rng(0)
    shape = dist.get_world_size(), TURNS, bags, length
    drawn = {name: draw(rng, rows, shape, "Zipf") for name, (rows, _) in shapes.items()}
    batches = [{name: ids[dist.get_rank(), t] for name, ids in drawn.items()} for t in range(TURNS)]
    return batches, torch.randn(bags, WIDTH * len(shapes))


def on_rank(rank: int, ranks: int, folder: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=ranks, rank=rank)
    small = {"table0": (100, WIDTH)}
    ours(*sharded(small), *inputs(16, 1, small))()  # loads the kernels
    given = {size: inputs(*size) for size in BATCHES}

    before = peak_memory()
    trained = sharded(SHAPES)
    ours(*trained, *given[1024, 1])()
    share = torch.tensor((peak_memory() - before) / (sum(ROWS) * WIDTH * 4))
    dist.all_reduce(share, dist.ReduceOp.MAX)

    rivals = {
        "ours": partial(ours, *trained),
        "same": partial(accumulated, *trained),
        "torchrec": partial(theirs, torchrec_tables()),
    }
    times = [
        interleave(
            {name: make(*arguments) for name, make in rivals.items()},
            rounds=25 if bags * length < 2000 else 7,
            before=dist.barrier,
        )
        for (bags, length), arguments in given.items()
    ]
    if not rank:
        (folder / "result").write_text(json.dumps([share.item(), times]))
    dist.destroy_process_group()


def main() -> None:
    rows = []
    for ranks in 2, 4:
        with tempfile.TemporaryDirectory() as folder:
            arguments = ranks, Path(folder)
            torch.multiprocessing.start_processes(on_rank, arguments, ranks, start_method="fork")
            share, times = json.loads(Path(folder, "result").read_text())
        rows += [
            {
                "Ranks, a rank's batch × ids in a bag": f"{ranks}, {bags:,}×{length}",
                "TorchRec, ms": seconds["torchrec"] * 1e3 / TURNS,
                "netwright, ms": seconds["ours"] * 1e3 / TURNS,
                "Over TorchRec ×": seconds["torchrec"] / seconds["ours"],
                "With `nw.accumulate` ×": seconds["torchrec"] / seconds["same"],
                "Peak memory of a rank": share if (bags, length) == (1024, 1) else "",
            }
            for (bags, length), seconds in zip(BATCHES, times, strict=True)
        ]
    publish(
        "sharding-1-torchrec",
        title="Sharded tables: a step beside TorchRec",
        method=f"""Lookup, backward pass and row-wise Adagrad for 26 tables of width {WIDTH}, with
        the rows of Criteo's features up to 500,000 ({sum(ROWS) * WIDTH * 4 / 1e9:.1f} GB) and
        Zipf ids of exponent 1.1. TorchRec shards table-wise, updates inside its backward pass, and
        gets its ids already joined. It sends one pooled row for each bag, however long, and
        netwright each distinct row: to pool where the rows are would make the bits depend on
        the ranks. So long bags are netwright's worst case. All ranks share two cores, and talk
        through gloo. Both sides run on huge pages, with an allocator that keeps freed memory.
        Memory is the largest growth of a rank while it builds and trains netwright's tables, as
        a share of their size.""",
        rows=rows,
        packages=["torch", "numba", "torchrec", "fbgemm-gpu-cpu"],
        plot=["Over TorchRec ×", "With `nw.accumulate` ×"],
    )


if __name__ == "__main__":
    tuned = os.environ | HUGE_PAGES | KEEP_MEMORY
    if tuned != os.environ:  # allocators read their settings at the start
        os.execve(sys.executable, sys.orig_argv, tuned)
    main()
