"""Samplers, shards and the loader, beside torch's, torchdata's and webdataset's.

Name tables as arguments to measure only those.
"""

import itertools
import sys
import tarfile
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import torch
import webdataset
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import netwright as nw
from benchmarks.harness import interleave, peak_memory, publish

LOADERS = {"torch": data.DataLoader, "torchdata": StatefulDataLoader, "netwright": nw.DataLoader}


class Numbers(data.Dataset):
    def __init__(self, size: int, seconds: float = 0) -> None:
        self.size = size
        self.seconds = seconds

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> int:
        until = time.perf_counter() + self.seconds
        while time.perf_counter() < until:
            pass
        return index


class Tokens(data.IterableDataset):
    def __init__(self, numbers: Numbers) -> None:
        self.numbers = numbers

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (torch.full((512,), self.numbers[index]) for index in range(len(self.numbers)))


def throughput() -> list[dict]:
    size = 2_000_000
    table = data.TensorDataset(torch.randn(30_000, 32), torch.arange(30_000))
    samplers = {
        "torch": data.RandomSampler(range(size)),
        "netwright": nw.data.RandomSampler(size, seed=0),
    }
    cases = [("RandomSampler, 2 million indices", size, samplers)]
    for label, dataset, workers in [
        ("TensorDataset", table, 0),
        ("50 µs an item", Numbers(5_000, 50e-6), 0),
        ("50 µs an item, 2 workers", Numbers(20_000, 50e-6), 2),
    ]:
        loaders = {
            n: kind(dataset, 64, shuffle=True, num_workers=workers) for n, kind in LOADERS.items()
        }
        cases.append((label, len(dataset), loaders))
    streams = {n: kind(Tokens(Numbers(5_000, 50e-6)), 64) for n, kind in LOADERS.items()}
    cases.append(("A stream of 512 tokens, 50 µs an item", 5_000, streams))
    rows = []
    for label, count, sources in cases:
        seconds = interleave(
            {name: partial(deque, source, 0) for name, source in sources.items()}, rounds=3
        )
        rates = {f"{name}, thousand/s": count / taken / 1e3 for name, taken in seconds.items()}
        rows.append(
            {"Source": label, **rates, "Over torch ×": seconds["torch"] / seconds["netwright"]}
        )
    return rows


def halfway(name: str, size: int) -> dict:
    loader = LOADERS[name](Numbers(size), 1000, shuffle=True)
    if name == "netwright":  # going there would take minutes at a billion
        return loader.state_dict() | {"position": size // 2}
    deque(itertools.islice(loader, size // 2000), 0)
    return loader.state_dict()


def resume(name: str, size: int, state: dict) -> dict[str, float]:
    next(iter(LOADERS[name](Numbers(1000), 1000, shuffle=True)))  # imports what is lazy
    loader, before = LOADERS[name](Numbers(size), 1000, shuffle=True), peak_memory()
    start = time.perf_counter()
    loader.load_state_dict(state)
    next(iter(loader))
    taken = time.perf_counter() - start
    return {f"{name}, ms": taken * 1e3, f"{name}, MB": (peak_memory() - before) / 1e6}


def resuming() -> list[dict]:
    rows = []
    for power in 7, 12:
        rows.append({"Samples": f"10^{power}"})
        for name in ["torchdata"] * (power < 9) + ["netwright"]:
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                rows[-1] |= pool.submit(resume, name, 10**power, halfway(name, 10**power)).result()
    return rows


def log_normal(count: int, sigma: float = 1) -> np.ndarray:
    return np.random.default_rng(0).lognormal(5, sigma, count).astype(int).clip(1, 4096)


def padding() -> list[dict]:
    from transformers.trainer_pt_utils import LengthGroupedSampler  # only this table waits for it

    rows = []
    for count, max_tokens in (5000, 8192), (100_000, 16_384):
        lengths = log_normal(count)
        batches = list(nw.data.TokenBatchSampler(lengths, max_tokens, seed=0))
        size = round(count / len(batches))
        torch.manual_seed(0)
        rivals = {
            "shuffled": data.BatchSampler(data.RandomSampler(lengths), size, False),
            "group_by_length": data.BatchSampler(
                LengthGroupedSampler(size, lengths=lengths.tolist()), size, False
            ),
            "netwright": batches,
        }
        costs = {n: [len(b) * lengths[b].max() for b in rival] for n, rival in rivals.items()}
        row = {"Items, max_tokens": f"{count:,}, {max_tokens:,}"}
        row |= {f"{n}, %": 100 * (1 - lengths.sum() / sum(c)) for n, c in costs.items()}
        rows.append(row | {"Budget used, %": 100 * np.mean(costs["netwright"]) / max_tokens})
    return rows


def write_tars(folder: str, sample_bytes: int) -> list[str]:
    paths = [f"{folder}/{sample_bytes}-{number}.tar" for number in range(8)]
    for path in paths:
        with webdataset.TarWriter(path, encoder=False, format=tarfile.USTAR_FORMAT) as tar:
            for key in range(750):
                tar.write({"__key__": str(key), "bin": bytes(sample_bytes), "cls": b"1"})
    return paths


def tar_throughput() -> list[dict]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for size, workers in (1000, 0), (1000, 2), (50_000, 2):
            paths = write_tars(folder, size)
            theirs = webdataset.WebDataset(paths, shardshuffle=len(paths)).shuffle(1000)
            ours = nw.data.Shards(paths, sizes=[750] * len(paths), buffer=1000)
            options = {"num_workers": workers, "collate_fn": len}
            loaders = {
                "webdataset": data.DataLoader(theirs, 64, **options),
                "netwright": nw.DataLoader(ours, 64, **options),
            }
            seconds = interleave({name: partial(sum, it) for name, it in loaders.items()}, rounds=3)
            rows.append(
                {"Samples": f"{size // 1000} kB, {workers} workers"}
                | {f"{name}, thousand/s": len(ours) / s / 1e3 for name, s in seconds.items()}
                | {"Over webdataset ×": seconds["webdataset"] / seconds["netwright"]}
            )
    return rows


TABLES = {
    "data-1-throughput": lambda: {
        "title": "Throughput",
        "method": """Samples a second over a shuffled epoch, in batches of 64. netwright seeds three
        random number generators for each batch. It also hashes the samples of a stream that has
        no `state_dict`, in order to check a replay.""",
        "rows": throughput(),
        "packages": ["torch", "torchdata"],
        "plot": ["Over torch ×"],
    },
    "data-2-resume": lambda: {
        "title": "Resuming half-way through an epoch",
        "method": """From `load_state_dict` to the first batch of 1,000, and the rise in peak
        memory, in a new process. torchdata was not run above ten million.""",
        "rows": resuming(),
        "packages": ["torch", "torchdata"],
    },
    "data-4-tar": lambda: {
        "title": "Samples from tar shards",
        "method": """An epoch of 8 local shards of 750 samples, in batches of 64, with a shuffle
        buffer of 1,000 and no decoding.""",
        "rows": tar_throughput(),
        "packages": ["torch", "webdataset"],
    },
    "data-6-padding": lambda: {
        "title": "Padding in token batches",
        "method": """The share of all tokens that is padding, on log-normal lengths (median 148,
        sigma 1, at most 4,096). The peers have a fixed batch size, which gives as many batches:
        torch's shuffle, and Transformers' `group_by_length`.""",
        "rows": padding(),
        "packages": ["torch", "transformers"],
    },
}

if __name__ == "__main__":
    for name in sys.argv[1:] or TABLES:
        publish(name, **TABLES[name]())
