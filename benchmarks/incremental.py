"""Incremental checkpoints beside full ones and `torch.distributed.checkpoint.async_save`."""

import gc
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import netwright as nw
from benchmarks.checkpoint import AsyncSaver
from benchmarks.harness import interleave, peak_memory, publish, release_memory


class Workload(NamedTuple):
    state: dict
    train: Callable[[], int]  # takes a step, and returns the bytes that it changed
    saves: int  # enough for the long run


def dense(frozen: int, trained: int, width: int, saves: int) -> Workload:
    backbone = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(frozen))).requires_grad_(False)
    adapters = nn.ParameterList(torch.randn(width, 1024) for _ in range(trained))
    optimizer = torch.optim.AdamW(adapters.parameters(), fused=True)
    gradient = torch.randn(width, 1024)

    def train() -> int:
        for parameter in adapters:
            parameter.grad = gradient
        optimizer.step()
        optimizer.zero_grad()
        return 3 * sum(parameter.nbytes for parameter in adapters)

    model = nn.ModuleList([backbone, adapters])
    return Workload({"model": model, "optimizer": optimizer}, train, saves)


def table() -> Workload:
    model = nn.Embedding(230_000, 32, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters())

    def train() -> int:
        model(ids := torch.randint(230_000, (1200,))).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return 3 * model.weight[ids.unique()].nbytes

    return Workload({"model": model, "optimizer": optimizer}, train, 480)


WORKLOADS = {
    "Frozen backbone": lambda: dense(78, 12, 4, saves=12),
    "Table with SparseAdam": table,
    "Everything changes": lambda: dense(0, 16, 1024, saves=4),
}


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def long_run(name: str, folder: Path) -> dict:
    """Count bytes, and leave the directory as it was at its largest in `folder / "longest"`."""
    state, train, saves = WORKLOADS[name]()
    seen, changed, most = {}, 0, 0
    train()
    with nw.Checkpointer(run := folder / "run", state, every=1, incremental=True) as checkpoints:
        full = os.path.getsize(checkpoints.save())
        for _ in range(saves):
            changed += train()
            checkpoints.step()
            checkpoints._life.wait()
            seen |= dict.fromkeys((path.name, path.stat().st_size) for path in run.iterdir())
            if (stored := size_of(run)) > most:
                most, files = stored, len(os.listdir(run)) - 1
                shutil.rmtree(folder / "longest", ignore_errors=True)
                shutil.copytree(run, folder / "longest", copy_function=os.link)
        (folder / "full").mkdir()
        os.rename(checkpoints.save("full"), folder / "full/step-000000000.safetensors")
    shutil.rmtree(run)
    written = sum(size for _, size in seen) - full
    return {
        "Run": name,
        "State, MB": full / 1e6,
        "Changed, MB": changed / saves / 1e6,
        "Written, MB": written / saves / 1e6,
        "Written / changed": written / changed,
        "Most stored / state": most / full,
        "Files then": files,
    }


def timed(name: str, folder: Path) -> list[dict]:
    state, train, _ = WORKLOADS[name]()
    train()
    with ExitStack() as stack:
        saves, waits, memory = {}, {}, {}
        for mode in "incremental", "full", "async_save":
            if mode == "async_save":
                saver = AsyncSaver(folder / "dcp", state)
                saves[mode], waits[mode] = saver.save, saver.wait
            else:
                ours = nw.Checkpointer(
                    folder / f"{mode} run", state, every=1, incremental=mode != "full"
                )
                saves[mode], waits[mode] = stack.enter_context(ours).step, ours._life.wait
            gc.collect()
            release_memory()
            Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
            before = peak_memory()
            for _ in range(2):
                train(), saves[mode](), waits[mode]()
            memory[mode] = peak_memory() - before

        def prepare() -> None:
            for wait in waits.values():
                wait()
            if next(turns) == 0:
                train()
                time.sleep(0.02)  # torch's idle threads spin, which would slow the first rival only

        turns = itertools.cycle(range(len(saves)))
        stalls = interleave(saves, before=prepare, rounds=5, warmup=0)
        whole = {mode: lambda mode=mode: (saves[mode](), waits[mode]()) for mode in saves}
        durable = interleave(whole, before=prepare, rounds=3, warmup=0)
        sizes = {
            mode: max((folder / f"{mode} run").iterdir()).stat().st_size
            for mode in ("incremental", "full")
        }
        sizes["async_save"] = size_of(folder / "dcp/last")

    def restore(source: str) -> None:
        with suppress(KeyboardInterrupt), nw.Checkpointer(folder / source, state):
            raise KeyboardInterrupt  # to leave without saving

    restores = {"incremental": partial(restore, "longest"), "full": partial(restore, "full")}
    restored = interleave(restores, rounds=5, before=release_memory)
    return [
        {
            "Run": f"{name}: {mode}",
            "File, MB": sizes[mode] / 1e6,
            "Stall, ms": stalls[mode] * 1e3,
            "Until durable, ms": durable[mode] * 1e3,
            "Host memory, MB": memory[mode] / 1e6,
            "Restore, ms": restored[mode] * 1e3 if mode in restored else "",
        }
        for mode in saves
    ]


def count_bytes(scratch: Path) -> None:
    for name in WORKLOADS:
        (scratch / name).mkdir()
    publish(
        "incremental-1-bytes",
        title="Incremental checkpoints: bytes",
        method="""A checkpoint at every step, with `keep=3`. Changed and written are the means for a
        step after the first, rebases included; a full checkpoint writes the whole state. The
        table's 1,200 ids a step are uniformly random, which is the worst case, since rows that
        recur are merged.""",
        rows=[long_run(name, scratch / name) for name in WORKLOADS],
        packages=["torch"],
    )


def measure_time(scratch: Path) -> None:
    publish(
        "incremental-2-time",
        title="Incremental checkpoints: time and memory",
        method="""The same runs, for a save between rebases. `async_save` reuses its buffers. Host
        memory is the rise in the process's peak. Restore is the time to enter a Checkpointer,
        from the page cache; the incremental one is from the directory at its largest.""",
        rows=[row for name in WORKLOADS for row in timed(name, scratch / name)],
        packages=["torch"],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        count_bytes(Path(temporary))
        measure_time(Path(temporary))
