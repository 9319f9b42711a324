"""Datasets for the loader's tests, in a module that spawned workers can import."""

import random

import numpy as np
import torch

from netwright._warmup import warm_up


def check_warm(worker_id):
    assert warm_up.cache_info().currsize, "MKL must be warmed up before the user's code runs"


rng = None


def shifted(index):
    return index + rng.random()


def noisy(index):
    noise = torch.rand(()).item(), np.random.standard_normal(), random.random()
    return torch.tensor([index, *noise], dtype=torch.float64)


class Noisy(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return noisy(index)


class Batched(Noisy):
    __getitem__ = None

    def __getitems__(self, indices):
        return [noisy(index) for index in indices]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        items = range(worker.id, 11, worker.num_workers) if worker else range(11)
        return map(noisy, items)


def read_noisy(shard):
    shift = noisy(0)  # drawn once, for the whole shard
    return (noisy(index) + shift for index in shard)
