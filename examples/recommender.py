"""Learn what each user likes from a CSV of interactions, and ship the scorer as ONNX.

The CSV has a header row, with the user in the first column and the item in the second. Run it with
`python`, or under `torchrun` with 1, 2, 3 or 6 ranks, which then share out the tables' rows. Kill
it whenever you like, and start it again with any of those numbers: it ships the same file.
"""

import argparse
import codecs
import contextlib
import csv
import hashlib
import io
import os
import statistics
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import torch.distributed as dist
from torch import nn

import netwright as nw

WIDTH = 32
NEGATIVES = 8
TOP = 10
FEWEST = 100
ROWS_PER_ID = 16  # so that few ids share a row


class Factors(nn.Module):
    """Scores candidate items [batch, candidates] for users [batch], all given as raw ids."""

    def __init__(self, users, items):
        super().__init__()
        shapes = {"user": (ROWS_PER_ID * users, WIDTH), "item": (ROWS_PER_ID * items, WIDTH)}
        with torch.device("meta"):  # no memory until they are sharded or loaded
            self.tables = nw.EmbeddingBagCollection(shapes, mode="sum", sparse=True, hashed=shapes)

    def forward(self, user, candidates):
        ids = {"user": user[:, None].expand_as(candidates), "item": candidates}
        joined = self.tables({name: each.reshape(-1, 1) for name, each in ids.items()})
        return (joined[:, :WIDTH] * joined[:, WIDTH:]).sum(1).view_as(candidates)


def say(text):
    if os.environ.get("RANK", "0") == "0":
        print(text, flush=True)


def generated():
    """Return 60,000 interactions of users who each favour one of 40 genres."""
    rng = np.random.default_rng(0)
    users = rng.integers(3000, size=60_000)
    genres = np.where(rng.random(len(users)) < 0.8, users % 40, rng.integers(40, size=len(users)))
    items = genres * 50 + np.minimum(rng.geometric(0.06, len(users)) - 1, 49)
    return [(f"user {user}", f"item {item}") for user, item in zip(users, items, strict=True)]


def read_rows(path):
    """Return the number and the cells of each line that has any."""
    try:
        with path.open("rb") as file:  # Excel's "Unicode Text" is UTF-16, and says so
            is_utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig").read()
    except OSError as error:
        sys.exit(f"error: {path} cannot be read: {error.strerror}. Give the path of a CSV file.")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        sys.exit(f"error: {path} is not UTF-8 text. Save it as CSV UTF-8.")
    lines = text.split("\n")

    def rows_split_by(delimiter):
        return sum(
            len(next(csv.reader([line[:1000]], delimiter=delimiter))) > 1 for line in lines[:100]
        )

    rows = csv.reader(io.StringIO(text), delimiter=max("\t;,", key=rows_split_by), strict=True)
    try:
        stripped = [(rows.line_num, [cell.strip() for cell in row]) for row in rows]
    except csv.Error as error:
        sys.exit(f"error: {path}, line {rows.line_num}: {error}. Check its quotes.")
    return [(line, cells) for line, cells in stripped if any(cells)]


def read_pairs(path):
    rows = read_rows(path)
    header = None
    pairs = []
    usual = statistics.mode([sum(map(bool, cells)) for _, cells in rows] or [2])
    for line, cells in rows:
        filled = sum(map(bool, cells))
        pair = tuple(cells[:2])
        if header is None and filled < usual and (cells[0] or filled == 1):
            continue  # a title above the header
        if len(pair) < 2 or not all(pair):
            sys.exit(f"error: {path}, line {line}, lacks a user or an item. Fill in both.")
        if header is None:
            header = pair
            say(f"users from column {header[0]!r}, items from column {header[1]!r}")
        elif pair != header:
            pairs.append(pair)
    if len(set(pairs)) < FEWEST:
        sys.exit(
            f"error: {path} has {len(set(pairs))} different interactions. Give {FEWEST} or more."
        )
    return pairs


def raw_id(name):
    """Return an int64 as it is, and 64 bits of a digest for any other name."""
    with contextlib.suppress(ValueError):
        if str(number := int(name)) == name and -(2**63) <= number < 2**63:
            return number
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little", signed=True)


def train(model, pairs, items, directory, epochs):
    torch.manual_seed(0)
    nw.embedding.shard(model.tables)
    for table in model.parameters():
        table.detach().mul_(0.05)
    optimizer = nw.embedding.SparseAdagrad(model.parameters(), lr=0.1, rowwise=True)
    loader = nw.DataLoader(pairs, batch_size=128, shuffle=True, micro_batches=6)
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    with nw.Checkpointer(directory, state, every=50, incremental=True) as checkpoints:
        for epoch in loader.epochs(epochs):
            for step in loader:
                for batch in nw.accumulate(model, step):
                    others = items[torch.randint(len(items), (len(batch), NEGATIVES))]
                    scores = model(batch[:, 0], torch.cat([batch[:, 1:], others], 1))
                    (-scores.log_softmax(1)[:, 0].sum()).backward()
                optimizer.step()
                optimizer.zero_grad()
                checkpoints.step()
            say(f"epoch {epoch + 1} of {epochs}")


def ship(users, items, folder):
    """Export the newest checkpoint, whose tables stay on disk until they are read."""
    model = Factors(len(users), len(items))
    model.load_state_dict(nw.load(folder / "checkpoints", key="model", mmap=True), assign=True)
    torch.manual_seed(0)
    samples = [
        (users[torch.randint(len(users), (64,))], items[torch.randint(len(items), (64, count))])
        for count in range(20, 36)  # the number of candidates varies, so the file takes any
    ]
    path = folder / "model.onnx"
    say(f"\n{nw.export(model, path, samples=samples, max_error=0.03, output_names=['scores'])}")
    return model, onnxruntime.InferenceSession(path)


def hit_rate(score, training, held_out, items):
    """Return how often a held-out item is among the best that its user has not had yet."""
    hits = 0
    for user, item in held_out.tolist():
        scores = score(np.array([user]), items[None])[0].astype(float)
        scores[items.searchsorted(training[training[:, 0] == user, 1])] = -np.inf
        hits += (scores >= scores[items.searchsorted(item)]).sum() <= TOP
    return hits / len(held_out)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", type=Path, help="default: generated interactions")
    parser.add_argument("--out", type=Path, default="runs/recommender", help="the run's folder")
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args()

    named = dict.fromkeys(read_pairs(args.csv) if args.csv else generated())
    pairs = torch.tensor([(raw_id(user), raw_id(item)) for user, item in named])
    users, items = (column.unique() for column in pairs.T)
    say(f"{len(pairs):,} interactions of {len(users):,} users with {len(items):,} items")
    pairs = pairs[np.random.default_rng(0).permutation(len(pairs))]
    held_out, training = pairs.tensor_split([min(1000, len(pairs) // 10)])

    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    train(Factors(len(users), len(items)), training, items, args.out / "checkpoints", args.epochs)
    if dist.is_initialized():
        dist.destroy_process_group()
    if os.environ.get("RANK", "0") != "0":
        return

    model, session = ship(users, items, args.out)
    counts = torch.searchsorted(items, training[:, 1].contiguous()).bincount(minlength=len(items))
    scorers = {
        "most popular": lambda *_: counts[None].numpy(),
        "before export": lambda *ids: model(*map(torch.tensor, ids)).detach().numpy(),
        "after export": lambda *ids: session.run(None, {"user": ids[0], "candidates": ids[1]})[0],
    }
    say(f"\nheld-out items found in the top {TOP}")
    for name, score in scorers.items():
        say(f"  {name:14} {hit_rate(score, training.numpy(), held_out, items.numpy()):6.1%}")


if __name__ == "__main__":
    try:
        main()
    except nw.NetwrightError as error:
        sys.exit(f"error: {error}")
