"""What the loader does over a real process group. One job of three ranks tries it all."""

import itertools
import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import netwright as nw
from netwright.data import Packed, Shards
from tests.data.corpora import document, tokenize, write
from tests.processes import finish

DOCUMENTS = 4000


def packed(folder, suffix, workers=0, calls=None):
    def counted(sample):
        if calls is not None:
            calls.append(1)
        return tokenize(sample)

    dataset = Packed(Shards(folder / f"*.{suffix}", buffer=100), counted, length=64)
    return nw.DataLoader(dataset, 8, micro_batches=4, num_workers=workers)


def sums(steps):
    return [[batch["input_ids"].sum().item() for batch in step] for step in steps]


class Numbers(torch.utils.data.IterableDataset):
    def __init__(self, start=0, step=1):
        self.numbers = range(start, 99, step)

    def __iter__(self):
        return iter(self.numbers)


def outcome(loader):
    try:
        return len(list(loader))
    except nw.NetwrightError as error:
        return str(error)


def on_each_rank(folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    rank, found = dist.get_rank(), {}
    for suffix in "jsonl", "jsonl.gz":
        loader = packed(folder, suffix, calls=(calls := []))
        if rank == 1:
            next(iter(loader))
            calls.clear()
        dist.barrier()
        steps = sums(step for _ in loader.epochs(1) for step in loader)
        found[suffix] = {"steps": steps, "calls": len(calls), "state": loader.state_dict()}
    found["workers"] = sums(packed(folder, "jsonl.gz", workers=2))
    bad = Packed(Shards(folder / "bad.ndjson"), lambda _: [1], length=4)
    found["bad"] = outcome(nw.DataLoader(bad, num_workers=1).batches(10**6))
    found["unsharded"] = [
        outcome(nw.DataLoader(Numbers(), 9)),
        outcome(nw.DataLoader(range(9), sampler=[4, 1, 2])),
        outcome(nw.DataLoader(Numbers(), 9, world_size=1)),
        outcome(nw.DataLoader(Numbers(rank, 3), 11)),
    ]
    loaders = [accelerator.prepare(nw.DataLoader(torch.arange(n), 3, n > 9)) for n in (13, 9, 1)]
    found["gathered"] = [
        sorted(torch.cat([*map(accelerator.gather_for_metrics, loader)]).tolist())
        for loader in loaders
    ]
    shards = [Shards([range(4), range(4, n)], iter, buffer=3) for n in (4, 7, 16, 17, 18)]
    tokens = nw.data.TokenBatchSampler([9] * 3 + [2] * 14, 9, seed=0)
    loaders = [nw.DataLoader(dataset, 3, num_workers=int(len(dataset) == 16)) for dataset in shards]
    loaders.append(nw.DataLoader(range(17), batch_sampler=tokens))
    found["gathered from streams"] = [
        sorted(n for x in loader for n in accelerator.gather_for_metrics(x.tolist()))
        for loader in map(accelerator.prepare, loaders)
    ]
    (folder / f"rank-{rank}.out").write_text(json.dumps(found))
    dist.barrier()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for suffix, part in itertools.product(["jsonl", "jsonl.gz"], range(24)):
        numbers = range(part, DOCUMENTS, 24)
        write(folder / f"{part}.{suffix}", [document(n, n % 13, 200) for n in numbers])
    (folder / "bad.ndjson").write_text("{}\n" * 5000 + "{\n")
    root = Path(__file__).parents[2]
    finish("-m", "tests.data.test_ranks", folder, ranks=3, preload="frameworks", cwd=root)
    return folder, [json.loads((folder / f"rank-{rank}.out").read_text()) for rank in range(3)]


def joined(ranks):
    return [[*itertools.chain(*step)] for step in zip(*ranks, strict=True)]


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz"])
def test_ranks_share_the_tokenising_and_get_one_processs_steps(job, suffix):
    folder, ranks = job
    alone = packed(folder, suffix)
    assert joined(rank[suffix]["steps"] for rank in ranks) == sums(alone)
    assert all(rank[suffix]["state"] == alone.state_dict() for rank in ranks)
    assert sum(rank[suffix]["calls"] for rank in ranks) == DOCUMENTS
    assert max(rank[suffix]["calls"] for rank in ranks) < 1.2 * DOCUMENTS / 3


def test_workers_on_ranks_give_the_same_steps(job):
    folder, ranks = job
    assert joined(rank["workers"] for rank in ranks) == sums(packed(folder, "jsonl.gz"))


def test_a_bad_record_on_one_rank_raises_on_all(job):
    assert all("bad.ndjson, line 5,001" in rank["bad"] for rank in job[1])


def test_the_same_items_on_every_rank_are_refused_unless_meant(job):
    stream, sampler, meant, sharded = zip(*(rank["unsharded"] for rank in job[1]), strict=True)
    assert "Numbers begins with the same items on every rank" in str(stream)
    assert "list begins with the same items on every rank" in str(sampler)
    assert (meant, sharded) == ((11,) * 3, (3,) * 3)


def test_accelerate_gathers_each_sample_once(job):
    assert all(rank["gathered"] == [[*range(n)] for n in (13, 9, 1)] for rank in job[1])
    sizes = 4, 7, 16, 17, 18, 17
    assert all(rank["gathered from streams"] == [[*range(n)] for n in sizes] for rank in job[1])


if __name__ == "__main__":
    on_each_rank(Path(sys.argv[1]))
