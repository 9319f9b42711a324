"""Save and load beside torch.save, safetensors and plain I/O."""

import multiprocessing
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

import netwright as nw
from benchmarks.harness import interleave, peak_memory, publish, release_memory

RATIO = "Speed over the best peer ×"


def large() -> dict:
    return {f"layer{n}.weight": torch.rand(2500, 1000) for n in range(50)}


def small() -> dict:
    return {f"layer{n}.bias": torch.rand(64) for n in range(20_000)}


def plain() -> dict:
    rows = range(20_000)  # ten nodes each
    return {
        "log": [{"step": n, "loss": 1 / (n + 3), "tags": [f"run{n}", n % 7, None]} for n in rows]
    }


STATES = {
    "500 MB in 50 tensors": large,
    "20,000 small tensors": small,
    "200,000 plain nodes": plain,
}


def synced(save, state, path: Path) -> None:
    save(state, path)
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_raw(state: dict, path: Path) -> None:
    with path.open("wb") as file:
        for tensor in state.values():
            file.write(tensor.numpy())


def saving(name: str, folder: Path) -> dict:
    state, new = STATES[name](), folder / "new"
    rivals = {"netwright": partial(nw.save, state, new)}
    peers = {"torch": torch.save}
    if STATES[name] is not plain:
        peers |= {"safetensors": safetensors.torch.save_file, "plain I/O": write_raw}
    rivals |= {peer: partial(synced, save, state, new) for peer, save in peers.items()}
    seconds = interleave(rivals, rounds=7, before=lambda: new.unlink(missing_ok=True))
    return compared(name, seconds, seconds.pop("netwright"))


def compared(label: str, peers: dict, own: float) -> dict:
    best = min(seconds for peer, seconds in peers.items() if peer != "plain I/O")
    row = {"State": label, "netwright, ms": own * 1e3, RATIO: best / own}
    return row | {f"{peer}, ms": seconds * 1e3 for peer, seconds in peers.items()}


def used(state: dict) -> dict:
    """Touch every page, which is when a mapped file is read."""
    for tensor in state.values():
        if isinstance(tensor, torch.Tensor) and tensor.nbytes > 4096:
            tensor.view(-1)[::1024].sum()
    return state


def loading(name: str, folder: Path) -> list[dict]:
    state = STATES[name]()
    ours, pickled, official = (folder / n for n in ("ours", "torch", "official"))
    nw.save(state, ours)
    torch.save(state, pickled)
    peers = {
        "torch, mmap": lambda: used(torch.load(pickled, mmap=True)),
        "torch": lambda: used(torch.load(pickled)),
    }
    if STATES[name] is not plain:
        safetensors.torch.save_file(state, official)
        peers["safetensors"] = lambda: used(safetensors.torch.load_file(official))
    own = {name: lambda: used(nw.load(ours))}
    if STATES[name] is large:
        own = {
            f"{name}: mmap, unverified": lambda: used(nw.load(ours, mmap=True, verify=False)),
            f"{name}: mmap": lambda: used(nw.load(ours, mmap=True)),
        } | own
    os.sync()
    seconds = interleave(
        own | peers, rounds=3 if STATES[name] is small else 5, before=release_memory
    )
    return [compared(label, {p: seconds[p] for p in peers}, seconds[label]) for label in own]


def extra_memory(folder: Path) -> float:
    nw.save(torch.ones(1), folder / "memory")
    state = large()
    before = peak_memory()
    nw.save(state, folder / "memory")
    return (peak_memory() - before) / 1e6


def publish_saving(folder: Path) -> None:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        extra = pool.apply(extra_memory, [folder])
    publish(
        "archive-1-save",
        title="Save",
        method=f"""Every rival ends with an fsync, and netwright's checksums are on. Saving the
        500 MB state raised peak memory by {extra:.1f} MB.""",
        rows=[saving(name, folder) for name in STATES],
        packages=["torch", "safetensors"],
        plot=[RATIO],
    )


def publish_loading(folder: Path) -> None:
    publish(
        "archive-2-load",
        title="Load",
        method="""From the page cache, until every page of every tensor has been touched.
        safetensors and `torch.load(mmap=True)` map the file and check nothing, so the first row
        is the like-for-like one. In the other rows netwright compares every byte with its
        checksum, and without `mmap` it also copies into fresh memory, as plain `torch.load`
        does. The time to touch a mapped file varies by a factor of two with how the system has
        cached it, for every rival.""",
        rows=[row for name in STATES for row in loading(name, folder)],
        packages=["torch", "safetensors"],
        plot=[RATIO],
    )


if __name__ == "__main__":
    tables = {"save": publish_saving, "load": publish_loading}
    with tempfile.TemporaryDirectory() as scratch:
        for table in sys.argv[1:] or tables:
            tables[table](Path(scratch))
