"""The defined sum, stated plainly in NumPy, and a collection as separate bags."""

import copy

import numpy as np
import torch

COUNTS = [0, 1, 255, 256, 257, 767, 768, 769, 1023, 1024, 1025, 3072, 3073, 100_000]
SPREADS = ["uniform", "zipf", "equal"]


def make_ids(spread, count, rows):
    rng = np.random.default_rng(count)
    drawn = {
        "uniform": rng.integers(rows, size=count),
        "zipf": rng.zipf(1.2, count) % rows,
        "equal": np.full(count, rows - 1),
    }
    return torch.from_numpy(drawn[spread])


def defined_sum(contributions, ids, rows, dtype=None):
    exact = torch.float64 if contributions.dtype == torch.float64 else torch.float32
    values, ids = contributions.to(exact).numpy(), ids.numpy()
    table = np.zeros((rows, values.shape[1]), values.dtype)
    for row in np.unique(ids):
        own = values[ids == row]
        for start in range(0, len(own), 256):
            table[row] += np.cumsum(own[start : start + 256], axis=0)[-1]  # cumsum goes in order
    return torch.from_numpy(table).to(dtype or contributions.dtype)


class Separate(torch.nn.ModuleDict):
    """Copies of a collection's bags, called one by one."""

    def __init__(self, tables):
        super().__init__(copy.deepcopy(dict(tables.items())))

    def forward(self, ids, offsets=None, factors=None):
        offsets, factors = offsets or {}, factors or {}
        outs = [bag(ids[name], offsets.get(name), factors.get(name)) for name, bag in self.items()]
        return torch.cat(outs, 1)
