"""Packed rows: every token once, in the same rows on any topology, in the shares asked for."""

import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest
import torch

import netwright as nw
from netwright.data import Packed, Shards
from netwright.errors import ArgumentError, StateError
from tests.data.corpora import PAD, SUFFIXES, document, tokenize, tokens_of, write
from tests.data.resuming import assert_resumes

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def texts(first, count, size=5):
    return [document(number, size) for number in range(first, first + count)]


def expected(documents):
    return sorted(token for text in documents for token in tokenize(text))


def advance(dataset, state, steps, world=1, amend=False, **options):
    """Return the next steps' rows, rank after rank, and the state that all ranks then have."""
    ranks, states = [], []
    for rank in range(world):
        loader = nw.DataLoader(dataset, rank=rank, world_size=world, seed=3, **options)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)), amend=amend)
        ranks.append(list(itertools.islice(loader, steps)))
        states.append(loader.state_dict())
    assert states == states[:1] * world
    parts = [part for step in zip(*ranks, strict=True) for part in step]
    batches = itertools.chain(*parts) if options.get("micro_batches") else parts
    rows = [
        dict(zip(it, row, strict=True)) for it in batches for row in zip(*it.values(), strict=True)
    ]
    return rows, states[0]


def ids(rows):
    return [row["input_ids"].tolist() for row in rows]


def as_list(row):
    return row["input_ids"].tolist()


def drawn_source(rng, folder, numbers, longest):
    """Return a source of any kind, and its documents."""
    shards = [
        [
            document(next(numbers), rng.randint(0, longest), rng.choice([0, 900]))
            for _ in range(size)
        ]
        for size in [3, *rng.choices([0, 1, 9, 60], k=rng.choice([0, 2, 18]))]
    ]
    shards[0][0] = document(next(numbers), 2)
    documents = [text for shard in shards for text in shard]
    buffer = rng.choice([1, 40, 1000])
    kind = rng.choice(["index", "read", "files", "files", "mixed"])
    if kind == "index":
        return documents, documents
    if kind == "read":
        return Shards(range(len(shards)), shards.__getitem__, buffer=buffer), documents
    suffixes = rng.sample(SUFFIXES, 1 if kind == "files" else 4)
    paths = [write(folder / f"{next(numbers)}.{rng.choice(suffixes)}", it) for it in shards]
    return Shards(paths, buffer=buffer), documents


def check_a_random_history(seed, folder):
    rng = random.Random(seed)
    length, split = rng.choice([4, 16, 50]), rng.random() < 0.6
    numbers = itertools.count()
    longest = rng.choice([3, 2 * length if split else length])
    drawn = {
        name: drawn_source(rng, folder, numbers, longest) for name in "abc"[: rng.randint(1, 3)]
    }
    sources = {name: source for name, (source, _) in drawn.items()}
    weights = {name: rng.uniform(0.2, 1) for name in drawn} if rng.random() < 0.4 else None
    dataset = Packed(sources, tokenize, length=length, weights=weights, split=split, pad_id=PAD)
    fixed = {"shuffle": rng.random() < 0.8, "micro_batches": rng.choice([None, 4])}
    unbroken, _ = advance(dataset, None, 30 if weights else None, batch_size=16, **fixed)
    rows, state = [], None
    for restart in itertools.count():
        world = rng.randint(1, 4)
        options = {"batch_size": rng.randint(1, 5), "num_workers": rng.randint(0, 3), **fixed}
        steps = rng.randint(1, 4) if restart < 5 else 4 if weights else None
        more, state = advance(dataset, state, steps, world, **options)
        rows += more
        if state["epoch"] or restart == 5:
            break
    same = len(rows) if weights or fixed["micro_batches"] else max(0, len(rows) - 20)
    assert ids(rows[:same]) == ids(unbroken[:same])
    tokens = tokens_of(rows)
    if not split:
        assert all(len(row) == 0 or row[0] % 10**6 == 0 for row in map(tokens_of, zip(rows)))
    for name, (_, documents) in drawn.items():
        due = expected(documents)
        read = list(filter(set(due).__contains__, tokens))
        assert state["sources"][name]["tokens"] == len(read)
        assert state["sources"][name]["passes"] == len(read) // len(due)
        if not weights:
            assert sorted(read) == due
        for start in range(0, len(read), len(due)):  # no token comes again before its turn
            assert len(set(lap := read[start : start + len(due)])) == len(lap)


@pytest.mark.usefixtures("inline_workers")
@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 100), marks=pytest.mark.soak)])
def test_no_token_is_lost_or_repeated_on_drawn_files_and_topologies(seeds, tmp_path):
    for seed in seeds:
        check_a_random_history(seed, tmp_path)


def test_rows_in_order_are_the_documents_end_to_end(tmp_path):
    documents = [document(number, number % 11, 200) for number in range(300)]
    paths = [
        write(tmp_path / f"{n}.{it}", documents[n * 50 :][:50]) for n, it in enumerate(SUFFIXES)
    ]
    dataset = Packed(Shards(paths, buffer=20), tokenize, length=7, pad_id=PAD)
    for rows in dataset, nw.DataLoader(dataset, None, shuffle=False):
        assert tokens_of(rows) == expected(documents)
    workers = torch.utils.data.DataLoader(dataset, None, num_workers=2, collate_fn=as_list)
    assert list(workers) == ids(dataset)


def noisy(sample):
    return [token + random.randrange(1000) for token in tokenize(sample)]


def noisy_read(first):
    return (document(number, random.randint(1, 6)) for number in range(first, first + 9))


@pytest.mark.parametrize(("workers", "stride"), [(0, 1), (2, 7)])
def test_augmentation_in_read_tokenize_and_collate_resumes(workers, stride):
    def make(workers=0):
        dataset = Packed(Shards([0, 9], noisy_read, buffer=4), noisy, length=8)
        collate = lambda rows: rows[0]["input_ids"] + torch.rand(())  # noqa: E731
        return nw.DataLoader(dataset, 2, collate_fn=collate, num_workers=workers, seed=0)

    events = assert_resumes(make, lambda: make(workers), stride)
    assert events[0][2] != events[events.index("end of 0") + 1][2]


@pytest.mark.parametrize("split", [True, False])
def test_weights_are_shares_of_tokens_over_any_million(split):
    rng = np.random.default_rng(0)
    sizes = {
        "short": (5, 60),
        "medium": (100, 900),
        "long": (50_000, 200_000) if split else (900, 2048),
    }
    sources = {
        name: [(code, size) for size in rng.integers(*sizes[name], 40 if code == 3 else 900)]
        for code, name in enumerate(sizes, 1)
    }
    weights = {"short": 0.1, "medium": 0.6, "long": 0.3}
    dataset = Packed(
        sources, lambda it: np.full(it[1], it[0]), length=2048, weights=weights, split=split
    )
    loader = nw.DataLoader(dataset, 64, seed=0)
    tokens = torch.cat([batch["input_ids"].flatten() for batch in loader.batches(16)])
    tokens = tokens[tokens > 0]
    for code, name in enumerate(sizes, 1):
        sums = (tokens == code).cumsum(0)
        assert ((sums[10**6 :] - sums[: -(10**6)]) / 1e6 - weights[name]).abs().max() < 0.005
        total = sum(size for _, size in sources[name])
        assert loader.consumed()[name] == {"tokens": sums[-1], "passes": sums[-1] // total}


@pytest.mark.parametrize(("median", "length"), [(150, 512), (400, 1024), (600, 2048), (300, 4096)])
def test_whole_documents_leave_little_padding(median, length):
    sizes = np.random.default_rng(0).lognormal(np.log(median), 0.8, 5000).astype(int) + 10
    dataset = Packed(
        sizes[sizes <= length], lambda size: np.ones(size, int), length=length, split=False
    )
    rows = torch.cat([batch["input_ids"] for batch in nw.DataLoader(dataset, 64, seed=0)])
    assert rows.sum() == sizes[sizes <= length].sum()
    assert (rows == 0).float().mean() < 0.02


def test_sources_without_weights_are_mixed_through_the_epoch():
    sources = {"a": texts(0, 900, 3), "b": texts(900, 100, 40)}
    tokens = tokens_of(nw.DataLoader(Packed(sources, tokenize, length=32, pad_id=PAD), 4))
    for quarter in np.array_split(np.array(tokens) > 901 * 10**6 - 1, 4):
        assert 0.5 < quarter.mean() < 0.7


def test_every_rank_has_a_loss_in_the_last_step():
    dataset = Packed(texts(0, 3, 8), tokenize, length=16, pad_id=PAD)
    rows, _ = advance(dataset, None, None, 5, batch_size=2)
    assert sorted(tokens_of(rows)) == expected(texts(0, 3, 8))
    assert len(rows) == 5
    assert all((row["labels"] != -100).any() for row in rows)


@pytest.mark.parametrize(("options", "count"), [({}, 6), ({"micro_batches": 3}, 10)])
def test_drop_last_leaves_only_full_batches(options, count):
    dataset = Packed(texts(0, 11, 4), tokenize, length=4)
    assert len(advance(dataset, None, None, 3, batch_size=2, drop_last=True, **options)[0]) == count


def test_an_epoch_that_was_cut_short_is_followed_by_a_whole_one():
    dataset = Packed(texts(0, 11, 4), tokenize, length=4)
    dropping, broken = nw.DataLoader(dataset, 2, drop_last=True), nw.DataLoader(dataset, 2)
    assert [len(set(tokens_of(dropping))) for _ in range(3)] == [40] * 3
    next(iter(broken))
    assert sorted(tokens_of(broken)) == expected(texts(0, 11, 4))


def test_endless_rows_go_on_after_a_break_and_a_peek_costs_none():
    def make():
        dataset = Packed({"a": texts(0, 50)}, tokenize, length=8, weights={"a": 1})
        return nw.DataLoader(dataset, 2, seed=0)

    whole, broken, peeked = ids(make().batches(6)), make(), make()
    assert ids(batch for _ in range(3) for batch in itertools.islice(broken, 2)) == whole
    next(iter(peeked))
    assert ids(peeked.batches(6)) == whole


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "parquet"])
@pytest.mark.parametrize("split", [True, False])
def test_added_shards_and_sources_join_the_epoch_and_nothing_is_read_again(tmp_path, suffix, split):
    def dataset(**more):
        sources = Shards(tmp_path / "*", buffer=16)
        sources = {"web": sources, **more} if more else sources
        return Packed(sources, tokenize, length=8, split=split, pad_id=PAD)

    for name, first in ("b", 0), ("d", 50):
        write(tmp_path / f"{name}.{suffix}", texts(first, 50, 3))
    rows, state = advance(dataset(), None, 5, batch_size=2)
    write(tmp_path / f"c.{suffix}", texts(100, 50, 5))
    with pytest.raises(StateError, match="1 shards.*amend"):
        advance(dataset(), state, 1)
    more, state = advance(dataset(), state, 5, 2, amend=True)
    rows += more
    write(tmp_path / f"a.{suffix}", texts(150, 50, 2))
    for steps, amend in (3, True), (None, False):
        more, state = advance(dataset(code=texts(200, 9)), state, steps, amend=amend)
        rows += more
    documents = texts(0, 100, 3) + texts(100, 50, 5) + texts(150, 50, 2) + texts(200, 9)
    assert sorted(tokens_of(rows)) == expected(documents)
    assert sorted(tokens_of(advance(dataset(code=texts(200, 9)), state, None)[0])) == expected(
        documents
    )


def test_new_weights_count_from_the_amendment():
    def dataset(**weights):
        sources = {name: texts(1000 * n, 999) for n, name in enumerate(weights)}
        return Packed(sources, tokenize, length=10, weights=weights, pad_id=PAD)

    first, state = advance(dataset(a=9, b=1), None, 10, batch_size=10)
    with pytest.raises(StateError, match="weights.*amend"):
        advance(dataset(a=1, b=1), state, 1)
    with pytest.raises(StateError, match="source 'b'.*weight 0"):
        advance(dataset(a=1), state, 1, amend=True)
    second, state = advance(dataset(a=0, b=1, c=3), state, 10, batch_size=10, amend=True)
    assert Counter(token // 10**9 for token in tokens_of(second)) == {1: 250, 2: 750}
    third, state = advance(dataset(a=1, b=1, c=1), state, 10, batch_size=10, amend=True)
    assert len(set(tokens_of(first + second + third))) == 3000


def test_other_files_and_other_tokens_are_refused(tmp_path):
    def dataset(tokenize=tokenize):
        return Packed(Shards(tmp_path / "*.txt"), tokenize, length=4)

    write(tmp_path / "a.txt", texts(0, 20))
    _, state = advance(dataset(), None, 3)
    with pytest.raises(StateError, match="other tokens"):
        advance(dataset(str.encode), state, 1)
    write(tmp_path / "a.txt", texts(0, 21))
    with pytest.raises(StateError, match="saved with files"):
        advance(dataset(), state, 1, amend=True)


def test_the_state_is_small_whatever_the_corpus():
    def read(shard):
        return (np.arange(1, 1 + n % 300) for n in range(10**6))

    sources = {"many": Shards(range(10**5), read), "some": Shards(range(600), read)}
    dataset = Packed(
        sources | {"index": range(10**12)}, lambda it: np.ravel(it), length=512, split=False
    )
    assert len(json.dumps(advance(dataset, None, 2, micro_batches=64)[1])) < 10_000


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Packed("data/*.txt", tokenize, length=4), "Shards"),
        (lambda: Packed({}, tokenize, length=4), "name"),
        (lambda: Packed([], "gpt2", length=4), "function"),
        (lambda: Packed({"a": []}, tokenize, length=4, weights={"b": 1}), r"keys \['a'\]"),
        (lambda: Packed({"a": []}, tokenize, length=4, weights={"a": 0}), "above zero"),
        (lambda: Packed({"a": [""]}, str.encode, length=4, weights={"a": 1}), "'a' has no tokens"),
        (lambda: Packed(["abcde"], str.encode, length=4, split=False), "5 tokens.*row of 4"),
        (lambda: Packed(["a"], lambda _: {"input_ids": [1]}, length=4), "gave a dict"),
        (lambda: Packed(["a"], lambda _: [[1]], length=4), "flat list"),
        (lambda: Packed(["a"], lambda _: torch.ones(2), length=4), "integers"),
        (lambda: Packed(["a"], str, length=4), "gave a str"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ArgumentError, match=message):
        next(iter(nw.DataLoader(make())))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_names_its_shard_and_ends_no_epoch(tmp_path, workers):
    dataset = Packed(
        Shards([write(tmp_path / "a.txt", ["bad"])]), lambda _: next(iter(())), length=4
    )
    batches = iter(nw.DataLoader(dataset, num_workers=workers))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="a.txt"):
            next(batches)
