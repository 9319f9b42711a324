"""Shards, mixtures and token batches resume in Lightning, the Trainer and the Checkpointer."""

import json

import pytest

import netwright as nw
from tests.data import trainer_runs
from tests.data.trainer_runs import RUNS, SIZE, in_trainer
from tests.processes import finish


def indices(batches):
    return [int(sample) for batch in batches for sample in batch]


def assert_two_epochs(*ranks):
    half = len(ranks[0]) // 2
    first, second = (
        indices(batch for rank in ranks for batch in rank[start : start + half])
        for start in (0, half)
    )
    assert first != second
    assert set(first) == set(second) == set(range(SIZE))
    assert len(first) < SIZE + 5 * len(ranks) - 4  # padding repeats a batch of tokens at most


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-ranks")
    finish(trainer_runs.__file__, folder, ranks=2, preload="frameworks")
    return folder


@pytest.mark.parametrize(("train", "kind"), RUNS)
def test_two_ranks_resume_and_share_each_epoch_and_the_trainer_goes_on_alone(
    train, kind, two_ranks
):
    folder = two_ranks / f"{train.__name__}-{kind}"
    ranks = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]
    assert_two_epochs(*ranks)
    if train is in_trainer and kind != "tokens":
        seen = indices([*ranks[0][:4], *ranks[1][:4], *in_trainer(kind, folder, 4)])
        assert sorted(seen[:SIZE]) == sorted(seen[SIZE:]) == list(range(SIZE))


def test_the_checkpointer_goes_on_alone_only_inexactly_if_the_ranks_had_rngs_of_their_own(
    two_ranks,
):
    with pytest.raises(nw.NetwrightError, match="collate_fn.rng"):
        trainer_runs.in_checkpointer(two_ranks / "run", 9)
    first, second = (json.loads((two_ranks / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    rest = trainer_runs.in_checkpointer(two_ranks / "run", 9, exact=False)
    assert sorted(indices(first + second + rest)) == list(range(SIZE))


@pytest.mark.parametrize("kind", ["shards", "mixture", "tokens"])
def test_the_checkpointer(kind, tmp_path):
    def train(folder, stop):
        order = {"batch_sampler" if kind == "tokens" else "sampler": trainer_runs.sampler_of(kind)}
        loader = nw.DataLoader(trainer_runs.dataset_of(kind), collate_fn=list, seed=0, **order)
        state = {"loader": loader, "notes": {"seen": []}}
        with nw.Checkpointer(tmp_path / folder, state) as checkpoints:
            for batch in loader.batches(stop):
                state["notes"]["seen"].append(batch)
                checkpoints.step()
        return state["notes"]["seen"]

    train("stopped", 5)
    assert train("stopped", 30) == train("whole", 30)
