"""Embedding gradients and sparse steps beside PyTorch and FBGEMM, at two threads.

`python -m benchmarks.embedding tables sparse` measures only those of `PARTS`.
"""

import json
import os
import statistics
import subprocess
import sys
import warnings
from functools import cache, partial

import numpy as np
import torch
from torch import nn

import netwright as nw
from benchmarks.harness import interleave, publish
from netwright.embedding import SparseAdagrad, SparseAdam

SHAPES = {  # rows, width and the shape of the ids, of which two axes make bags
    "50k×128, 512": (50_000, 128, (512,)),
    "50k×128, 8,192": (50_000, 128, (8192,)),
    "50k×768, 8,192": (50_000, 768, (8192,)),
    "1M×64, 65,536": (1_000_000, 64, (65_536,)),
    "bags 1M×64, 2,048×32": (1_000_000, 64, (2048, 32)),
}
# How many values each categorical feature of Criteo's Kaggle data has.
CRITEO = [1460, 583, 10_131_227, 2_202_608, 305, 24, 12_517, 633, 3, 93_145, 5683, 8_351_593, 3194]
CRITEO += [27, 14_992, 5_461_306, 10, 5652, 2173, 4, 7_046_547, 18, 15, 286_181, 105, 142_572]
ROWS = [min(rows, 1_000_000) for rows in CRITEO]
MODELS = {
    "26×64": [(rows, 64) for rows in ROWS],
    "26×8 to 32": [(rows, 8 if rows < 100 else 16 if rows < 10_000 else 32) for rows in ROWS],
    "1M×64": [(1_000_000, 64)],
}
BATCHES = {  # bags, the ids in each, and how those are spread
    "26×64": [
        (256, 1, "Zipf"),
        (256, 20, "uniform"),
        (2048, 10, "Zipf"),
        (4096, 1, "Zipf"),
        (4096, 20, "uniform"),
    ],
    "26×8 to 32": [(256, 1, "uniform"), (256, 20, "Zipf"), (2048, 1, "Zipf"), (4096, 20, "Zipf")],
    "1M×64": [(2048, 32, "uniform")],
}
TURNS = 8  # batches, which take turns so that their rows are not in the cache
PACKAGES = ["torch", "numba"]
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def draw(rng, rows: int, shape: tuple[int, ...], spread: str) -> torch.Tensor:
    ranks = rng.zipf(1.1, shape) if spread == "Zipf" else rng.integers(rows, size=shape)
    return torch.from_numpy(rng.permutation(rows)[ranks % rows])


def milliseconds(rivals: dict, turns: int = TURNS) -> dict:
    """Return each rival's time for one batch. Quick rivals get more rounds."""
    first = interleave(rivals, rounds=1)
    rounds = min(25, max(3, int(1 / sum(first.values()))))
    seconds = interleave(rivals, rounds=rounds, warmup=0)
    return {name: each * 1e3 / turns for name, each in seconds.items()}


@cache
def bandwidth() -> float:
    """The best rate of clearing or copying a buffer that is far larger than the caches."""
    source, target = (torch.from_numpy(np.ones(1 << 27, np.float32)) for _ in range(2))
    seconds = interleave({"clear": target.zero_, "copy": lambda: target.copy_(source)})
    return max(target.nbytes / seconds["clear"], 2 * target.nbytes / seconds["copy"])


def floor_text() -> str:
    return f"""The floor is the bytes that must move, at the {bandwidth() / 1e9:.0f} GB/s that
    PyTorch clears or copies main memory with; what stays in the cache, or bypasses it, can beat
    that."""


def in_child(function, environment: dict) -> list[dict]:
    """Call a function in a new process, since the allocators read their settings at its start."""
    command = [sys.executable, "-m", "benchmarks.embedding", "--child", function.__name__]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def with_means(rows: list[dict]) -> list[dict]:
    label, *headings = rows[0]
    means = {k: statistics.geometric_mean(row[k] for row in rows) for k in headings if "×" in k}
    worst = {k: min(row[k] for row in rows) for k in means}
    return [*rows, {label: "geometric mean"} | means, {label: "worst case"} | worst]


class Case:
    """One table and its batches."""

    def __init__(self, name: str, spread: str) -> None:
        self.label = f"{name}, {spread}"
        self.rows, self.width, shape = SHAPES[name]
        self.batches = draw(np.random.default_rng(0), self.rows, (TURNS, *shape), spread).unbind()
        self.is_bag = len(shape) == 2
        self.upstream = torch.randn(shape[0], self.width)
        self.touched = len(self.batches[0].unique())

    def step(self, package, optimizer=None):
        kind = partial(package.EmbeddingBag, mode="sum") if self.is_bag else package.Embedding
        layer = kind(self.rows, self.width, sparse=optimizer is not None)
        update = optimizer(layer.parameters()).step if optimizer else lambda: None

        def run() -> None:
            for ids in self.batches:
                layer.weight.grad = None
                layer(ids).backward(self.upstream)
                update()

        return run

    def floor(self, rows_moved: int) -> float:
        """Milliseconds to read the touched rows and upstream, write the output, and move more."""
        rows = self.touched + 2 * len(self.upstream) + rows_moved
        return rows * self.width * 4 / bandwidth() * 1e3


def cases():
    return (Case(name, spread) for name in SHAPES for spread in ("Zipf", "uniform"))


def dense_times() -> list[dict]:
    return [milliseconds({"ours": c.step(nw), "torch": c.step(nn)}) for c in cases()]


def dense() -> None:
    tuned = (in_child(dense_times, each) for each in (HUGE_PAGES, HUGE_PAGES | KEEP_MEMORY))
    runs = zip(cases(), *tuned, dense_times(), strict=True)
    rows = [
        {
            "Table, tokens": case.label,
            "netwright, ms": huge["ours"],
            "Floor, ms": case.floor(case.rows),
            "Over PyTorch on huge pages ×": huge["torch"] / huge["ours"],
            "If it also keeps freed memory ×": kept["torch"] / kept["ours"],
            "Over default PyTorch ×": plain["torch"] / plain["ours"],
        }
        for case, huge, kept, plain in runs
    ]
    publish(
        "embedding-1-dense",
        title="Forward and dense backward",
        method=f"""float32 at 2 threads; Zipf has exponent 1.1. Both sides run with
        `THP_MEM_ALLOC_ENABLE=1`, which spares PyTorch most page faults in each new gradient,
        except in the last column. To keep freed memory, and spare the rest, set
        `MALLOC_MMAP_MAX_=0` and a large `MALLOC_TRIM_THRESHOLD_`. {floor_text()}""",
        rows=with_means(rows),
        packages=PACKAGES,
        plot=["Over PyTorch on huge pages ×", "Over default PyTorch ×"],
    )


OPTIMIZERS = {  # ours, PyTorch's, and how many tables they update
    "SparseAdam": (SparseAdam, torch.optim.SparseAdam, 3),
    "Adagrad": (SparseAdagrad, torch.optim.Adagrad, 2),
}


def sparse_times() -> list[dict]:
    def times(case: Case, ours, theirs) -> dict:
        inside = partial(ours, in_backward=True)
        rivals = {"ours": (nw, ours), "inside": (nw, inside), "torch": (nn, theirs)}
        return milliseconds({name: case.step(*rival) for name, rival in rivals.items()})

    return [{name: times(c, *pair[:2]) for name, pair in OPTIMIZERS.items()} for c in cases()]


def sparse() -> None:
    runs = list(zip(cases(), in_child(sparse_times, HUGE_PAGES), sparse_times(), strict=True))
    for name, (_, _, tables) in OPTIMIZERS.items():
        rows = [
            {
                "Table, tokens": case.label,
                "netwright, ms": huge[name]["ours"],
                "Floor, ms": case.floor(2 * tables * case.touched),
                "Over PyTorch on huge pages ×": huge[name]["torch"] / huge[name]["ours"],
                "With `in_backward` ×": huge[name]["torch"] / huge[name]["inside"],
                "Over default PyTorch ×": plain[name]["torch"] / plain[name]["ours"],
            }
            for case, huge, plain in runs
        ]
        publish(
            f"embedding-2-{name.lower()}",
            title=f"One table: forward, sparse backward and {name}",
            method=f"""netwright's layer and optimizer over PyTorch's. Pages and floors are as in
            the first table, at {bandwidth() / 1e9:.0f} GB/s.""",
            rows=with_means(rows),
            packages=PACKAGES,
            plot=["Over PyTorch on huge pages ×", "Over default PyTorch ×"],
        )


class Tables:
    """The same tables with row-wise Adagrad: FBGEMM's, and ours with and without `in_backward`."""

    def __init__(self, shapes: list[tuple[int, int]]) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        self.shapes = {f"table{number}": shape for number, shape in enumerate(shapes)}
        self.fbgemm = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(*shape, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for shape in shapes],
            optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
            stochastic_rounding=False,
            bounds_check_mode=ops.BoundsCheckMode.NONE,
        )
        make = partial(nw.EmbeddingBagCollection, self.shapes, mode="sum", sparse=True)
        separate = make()
        with torch.device("meta"):
            inside = make()
        inside.load_state_dict(separate.state_dict(), assign=True)  # to save memory
        self.ours = {
            name: (tables, SparseAdagrad(tables.parameters(), rowwise=True, in_backward=flag))
            for name, tables, flag in (("ours", separate, False), ("inside", inside, True))
        }

    def times(self, batch: int, length: int, spread: str) -> dict:
        """Return the milliseconds of a step, and the bytes that it must move."""
        rng = np.random.default_rng(0)
        turns = TURNS if batch * length < 20_000 else 2
        # Ours take turns on one set of weights, so each gets batches of its own.
        shape = 2 * turns, batch, length
        drawn = {name: draw(rng, rows, shape, spread) for name, (rows, _) in self.shapes.items()}
        batches = [{name: ids[turn] for name, ids in drawn.items()} for turn in range(2 * turns)]
        upstream = torch.randn(batch, sum(width for _, width in self.shapes.values()))
        joined = [torch.cat([*ids.values()]).view(-1) for ids in batches[:turns]]
        offsets = torch.arange(len(drawn) * batch + 1) * length

        def fbgemm() -> None:
            for ids in joined:
                self.fbgemm(ids, offsets).backward(upstream)

        def ours(tables, optimizer, batches) -> None:
            for ids in batches:
                optimizer.zero_grad()
                tables(ids).backward(upstream)
                optimizer.step()

        rivals = {
            "ours": partial(ours, *self.ours["ours"], batches[:turns]),
            "inside": partial(ours, *self.ours["inside"], batches[turns:]),
            "fbgemm": fbgemm,
        }
        touched = sum(len(ids[0].unique()) * self.shapes[name][1] for name, ids in drawn.items())
        moved = 3 * 4 * touched + 2 * upstream.nbytes + joined[0].nbytes
        return milliseconds(rivals, turns) | {"bytes": moved}


def table_times() -> list[dict]:
    results = []
    for name, shapes in MODELS.items():
        tables = Tables(shapes)
        for batch, length, spread in BATCHES[name]:
            label = {"label": f"{name}, {batch:,}×{length}, {spread}"}
            results.append(label | tables.times(batch, length, spread))
        del tables
    return results


def tables() -> None:
    runs = zip(in_child(table_times, HUGE_PAGES | KEEP_MEMORY), table_times(), strict=True)
    rows = [
        {
            "Tables, batch × ids in a bag": tuned["label"],
            "netwright, ms": tuned["ours"],
            "With `in_backward`, ms": tuned["inside"],
            "Floor, ms": tuned["bytes"] / bandwidth() * 1e3,
            "Over tuned FBGEMM ×": tuned["fbgemm"] / tuned["ours"],
            "With `in_backward` ×": tuned["fbgemm"] / tuned["inside"],
            "Over default FBGEMM ×": plain["fbgemm"] / plain["ours"],
        }
        for tuned, plain in runs
    ]
    publish(
        "embedding-3-fbgemm",
        title="Many tables: a step beside FBGEMM",
        method=f"""`EmbeddingBagCollection` with row-wise Adagrad, over FBGEMM's table-batched CPU
        operator, which updates inside its backward pass. The 26 tables have the rows of Criteo's
        features, from 3 up to a limit of a million, and the widths shown. FBGEMM gets its ids
        already joined, and does not check them. Both sides run on huge pages, and with an
        allocator that keeps freed memory, except in the last column. Floors are as in the first
        table, at {bandwidth() / 1e9:.0f} GB/s.""",
        rows=with_means(rows),
        packages=[*PACKAGES, "fbgemm-gpu-cpu"],
        plot=["Over tuned FBGEMM ×", "With `in_backward` ×"],
    )


def strategies() -> None:
    def direct_gain(tokens: int, size: int) -> float:
        batches = torch.randint(size, (16, tokens))
        upstream = torch.ones(tokens, 1)

        def run(layer) -> None:
            for ids in batches:
                torch.autograd.grad(layer(ids), layer.weight, upstream)

        layers = {s: nw.Embedding(size, 1, sparse=True, strategy=s) for s in ("direct", "sorted")}
        seconds = interleave({name: partial(run, layer) for name, layer in layers.items()})
        return seconds["sorted"] / seconds["direct"]

    publish(
        "embedding-4-strategies",
        title="`direct` over `sorted`",
        method="Forward and sparse backward on uniform ids at width 1, where grouping counts most.",
        rows=[
            {"Rows a token": ratio}
            | {f"{n:,} tokens ×": direct_gain(n, int(n * ratio)) for n in (512, 8192, 65_536)}
            for ratio in (0.25, 1, 2, 4, 16, 64)
        ],
        packages=PACKAGES,
    )


PARTS = {part.__name__: part for part in (dense, sparse, tables, strategies)}

if __name__ == "__main__":
    torch.set_num_threads(2)
    warnings.filterwarnings("ignore", "Sparse invariant")
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(globals()[sys.argv[2]]()))
    else:
        for name in sys.argv[1:] or PARTS:
            PARTS[name]()
