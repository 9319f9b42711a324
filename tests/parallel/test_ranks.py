"""Real ranks end on the bits of a lone process."""

import functools
import json
from pathlib import Path

import pytest

from tests.processes import finish

SCRIPT = Path(__file__).with_name("runs.py")


@functools.cache
def results(ranks, *args):
    """Zero ranks is a plain `python runs.py`, which has more threads than torchrun gives."""
    return json.loads(finish(SCRIPT, *args, ranks=ranks))


def assert_same(found, alone):
    assert {name: found[name] for name in alone} == alone
    digests = {}
    for name, digest in alone.items():
        assert digests.setdefault(name.split()[0], digest) == digest, name


def test_any_number_of_ranks_ends_on_the_bits_of_one_process():
    assert_same(results(3), results(0))  # one of them idles in an epoch's last step
    assert results(0)["dense plain"] != results(0)["edited"]


@pytest.mark.soak
@pytest.mark.parametrize("ranks", [1, 2, 4, 5, 6])
def test_the_other_numbers_of_ranks(ranks):
    assert_same(results(ranks), results(0))
    assert results(ranks)["mixed-precision"] == results(3)["mixed-precision"]


@pytest.mark.soak
def test_compiled_models_and_other_optimizers():
    assert_same(results(3, "slow"), results(0, "slow"))


def test_what_would_differ_is_refused_on_every_rank():
    expected = {
        "break": "left before its end",
        "no accumulate": "did not average",
        "after accumulate": "did not average",
        "after accumulate, sharded": "did not average",
        "before accumulate": "head.weight.grad is not the same on ranks 0 and 1",
        "part of the model": "holds every trained parameter",
        "buffer": "block.seen changed during the step",
        "other weights": "table.weight is not the same on ranks 0 and 1",
        "other steps": "at different steps",
        "fused shards": "Drop fused=True",
        "factored shards": "sums over its shards",
        "torch's norm": "clip with nw.clip_grad_norm_",
        "torch's norms": "clip with nw.clip_grad_norm_",
        "own directories": "not the same directory on ranks 0 and 1",
        "short sum": "got 2 values, and this rank has 3",
    }
    for misuse, words in expected.items():
        assert all(words in (message or "") for message in results(2, "misuses")[misuse]), misuse
    assert results(2, "misuses")["afterwards"] == results(0)["dense plain"]
