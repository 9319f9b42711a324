"""Learn what each user likes from a CSV of interactions, and ship the scorer as ONNX.

The CSV has a header row, with the user in the first column and the item in the second. Kill the
run whenever you like and start it again: it resumes.
"""

import argparse
import codecs
import csv
import io
import json
import statistics
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import nn

import netwright as nw

WIDTH, NEGATIVES, TOP, FEWEST = 32, 8, 10, 100


class Factors(nn.Module):
    """Scores candidate items [batch, candidates] for users [batch]."""

    def __init__(self, users, items):
        super().__init__()
        shapes = {"user": (users, WIDTH), "item": (items, WIDTH)}
        self.tables = nw.EmbeddingBagCollection(shapes, mode="sum", sparse=True)
        for table in self.tables.values():
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, user, candidates):
        ids = {"user": user[:, None].expand_as(candidates), "item": candidates}
        joined = self.tables({name: each.reshape(-1, 1) for name, each in ids.items()})
        return (joined[:, :WIDTH] * joined[:, WIDTH:]).sum(1).view_as(candidates)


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
    rows, header, pairs = read_rows(path), None, []
    usual = statistics.mode([sum(map(bool, cells)) for _, cells in rows] or [2])
    for line, cells in rows:
        filled, pair = sum(map(bool, cells)), tuple(cells[:2])
        if header is None and filled < usual and (cells[0] or filled == 1):
            continue  # a title above the header
        if len(pair) < 2 or not all(pair):
            sys.exit(f"error: {path}, line {line}, lacks a user or an item. Fill in both.")
        if header is None:
            header = pair
            print(f"users from column {header[0]!r}, items from column {header[1]!r}")
        elif pair != header:
            pairs.append(pair)
    if len(set(pairs)) < FEWEST:
        sys.exit(
            f"error: {path} has {len(set(pairs))} different interactions. Give {FEWEST} or more."
        )
    return pairs


def numbered(pairs):
    """Return the users' and the items' names, and each different pair as their numbers."""
    columns = [
        np.unique(column, return_inverse=True) for column in zip(*dict.fromkeys(pairs), strict=True)
    ]
    return [names.tolist() for names, _ in columns], torch.tensor(
        np.stack([ids for _, ids in columns], 1)
    )


def train(model, pairs, directory, epochs):
    loader = nw.DataLoader(pairs, batch_size=512, shuffle=True)
    optimizer = nw.embedding.SparseAdagrad(
        model.parameters(), lr=0.1, rowwise=True, in_backward=True
    )
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    with nw.Checkpointer(directory, state, every=100, incremental=True) as checkpoints:
        for epoch in loader.epochs(epochs):
            for batch in loader:
                others = torch.randint(model.tables["item"].num_embeddings, (len(batch), NEGATIVES))
                scores = model(batch[:, 0], torch.cat([batch[:, 1:], others], 1))
                (-scores.log_softmax(1)[:, 0].sum()).backward()
                optimizer.step()
                optimizer.zero_grad()
                checkpoints.step()
            print(f"epoch {epoch + 1} of {epochs}", flush=True)


def hit_rate(score, training, held_out, items):
    """Return how often a held-out item is among the best that its user has not had yet."""
    hits, everything = 0, np.arange(items)[None]
    for user, item in held_out.tolist():
        scores = score(np.array([user]), everything)[0].astype(float)
        scores[training[training[:, 0] == user, 1]] = -np.inf
        hits += (scores >= scores[item]).sum() <= TOP
    return hits / len(held_out)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", type=Path, help="default: generated interactions")
    parser.add_argument("--out", type=Path, default="runs/recommender", help="the run's folder")
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args()

    (users, items), pairs = numbered(read_pairs(args.csv) if args.csv else generated())
    print(f"{len(pairs):,} interactions of {len(users):,} users with {len(items):,} items")
    torch.manual_seed(0)
    pairs = pairs[torch.randperm(len(pairs))]
    held_out, training = pairs.tensor_split([min(1000, len(pairs) // 10)])
    model = Factors(len(users), len(items))
    train(model, training, args.out / "checkpoints", args.epochs)

    samples = [
        (torch.randint(len(users), (64,)), torch.randint(len(items), (64, count)))
        for count in range(20, 36)  # the number of candidates varies, so the file takes any
    ]
    path = args.out / "model.onnx"
    print(f"\n{nw.export(model, path, samples=samples, max_error=0.03, output_names=['scores'])}")
    (args.out / "names.json").write_text(json.dumps({"users": users, "items": items}), "utf-8")

    session = onnxruntime.InferenceSession(path)
    counts = np.bincount(training[:, 1], minlength=len(items))[None]
    scorers = {
        "most popular": lambda *_: counts,
        "before export": lambda *ids: model(*map(torch.tensor, ids)).detach().numpy(),
        "after export": lambda *ids: session.run(None, {"user": ids[0], "candidates": ids[1]})[0],
    }
    print(f"\nheld-out items found in the top {TOP}")
    for name, score in scorers.items():
        print(f"  {name:14} {hit_rate(score, training.numpy(), held_out, len(items)):6.1%}")


if __name__ == "__main__":
    try:
        main()
    except nw.NetwrightError as error:
        sys.exit(f"error: {error}")
