"""Sharded tables give what unsharded ones do. `sharded.py` has the checks that ranks run."""

from pathlib import Path

import pytest
import torch

import netwright as nw
from tests.processes import finish

CHECKS = [
    "outputs_and_gradients",
    "steps_without_accumulate",
    "a_scaler_skips_on_every_rank",
    "traffic",
    "errors_reach_every_rank",
    "refusals",
    "the_bits_of_one_process",
    "tied_tables_and_several_collections",
    "a_dense_part_without_accumulate",
    "other_devices_take_the_same_steps",
    "compiled",
]


@pytest.mark.parametrize(
    "ranks", [3, *(pytest.param(n, marks=pytest.mark.soak) for n in (1, 2, 4, 6))]
)
def test_ranks(ranks):
    assert finish(Path(__file__).with_name("sharded.py"), *CHECKS, ranks=ranks).split() == CHECKS


def resumed(folder, *counts):
    """Train a few steps on each number of ranks in turn, and return the last checkpoint."""
    for ranks in counts:
        finish(Path(__file__).with_name("resumed.py"), folder, 6 // len(counts), ranks=ranks)
    run = nw.load(folder)
    return run["tables"], run["adam"]["state"], run["adagrad"]["state"]


@pytest.mark.parametrize(
    "counts", [(2, 3), *(pytest.param(c, marks=pytest.mark.soak) for c in [(0, 6, 1), (3, 3, 0)])]
)
def test_a_run_goes_on_with_other_ranks_and_saves_only_changed_rows(tmp_path, counts):
    actual = resumed(tmp_path / "ranks", *counts)
    torch.testing.assert_close(actual, resumed(tmp_path / "alone", 0), rtol=0, atol=0)
    sizes = [checkpoint.size for checkpoint in nw.checkpoints(tmp_path / "ranks")]
    assert min(sizes) < max(sizes) / 10


def made(seed):
    torch.manual_seed(seed)
    with torch.device("meta"):
        tables = nw.EmbeddingBagCollection({"a": (20_000, 24), "b": (20_000, 24)})
        tables["a"].padding_idx = -1
        return nw.embedding.shard(tables)


def test_tables_on_the_meta_device_become_standard_normal():
    a, b = (table.weight.detach() for table in made(0).values())
    assert not a[-1].any()
    quantiles = torch.linspace(0.01, 0.99, 99)
    torch.testing.assert_close(
        b.quantile(quantiles), torch.special.ndtri(quantiles), atol=0.02, rtol=0
    )
    others = a, b.roll(1, 0), b.roll(1, 1), made(1)["b"].weight
    assert all((b * other).mean().abs() < 0.01 for other in others)
    assert torch.equal(b, made(0)["b"].weight)


def test_without_a_process_group_real_tables_stay():
    tables = nw.EmbeddingBagCollection({"a": (5, 2)})
    weight = tables["a"].weight
    assert nw.embedding.shard(tables)["a"].weight is weight
    with pytest.raises(nw.NetwrightError, match="EmbeddingBagCollection"):
        nw.embedding.shard(tables["a"])
