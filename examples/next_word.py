"""Train a next-word model on a text, and ship it as an 8-bit ONNX file.

Kill it whenever you like and run it again, with any number of workers: it resumes, and writes
the very bytes that an unbroken run writes.
"""

import argparse
import re
import sys
import unicodedata
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
import torch
from torch import nn

import netwright as nw

CONTEXT, WIDTH, VOCABULARY = 4, 96, 4000
UNKNOWN = 0  # stands for rare words, and for masked ones
MIN_WORDS, MAX_STEPS, MAX_EPOCHS = 2000, 2000, 8


class Windows(torch.utils.data.Dataset):
    """Each item is a few words, some of them masked at random, and the word that follows."""

    def __init__(self, windows):
        self.windows = windows

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, index):
        window = self.windows[index]
        masked = np.random.random(CONTEXT) < 0.1  # the loader seeds this for each batch
        return np.where(masked, UNKNOWN, window[:-1]), window[-1]


class NextWord(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.embedding = nw.Embedding(words, WIDTH)
        self.hidden = nn.Sequential(
            nn.Flatten(),
            nn.Linear(CONTEXT * WIDTH, 256),
            nn.GELU(),
            nn.Dropout(0.3),
            nn.Linear(256, WIDTH),
            nn.LayerNorm(WIDTH),
            nn.Dropout(0.2),
        )
        self.head = nn.Linear(WIDTH, words)
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.head.weight = self.embedding.weight

    def forward(self, context):
        return self.head(self.hidden(self.embedding(context)))


def read_words(path):
    try:
        text = path.read_text(encoding="utf-8-sig") if path else "\n\n".join(topics.values())
    except OSError as error:
        sys.exit(f"error: {path} cannot be read: {error.strerror}. Give the path of a text file.")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {path} is not UTF-8 at byte {error.start}. Save it as UTF-8 text.")
    if "\0" in text:
        sys.exit(f"error: {path} holds NUL bytes, as UTF-16 does. Save it as UTF-8 text.")
    # A repeated paragraph counts once, or the held-out part would not be new to the model.
    text = unicodedata.normalize("NFC", text.lower())
    paragraphs = dict.fromkeys(re.split(r"\n\s*\n", text))
    # Vowel signs and accents belong to their word, though `\w` does not match them.
    marks = "".join(c for c in set(text) if unicodedata.category(c).startswith("M"))
    words = re.findall(rf"[\w{marks}]+|[.,:;?!()]", " ".join(paragraphs))
    if len(words) < MIN_WORDS:
        found = f"too short, at {len(words):,} words" if text.strip() else "empty"
        sys.exit(f"error: {path} is {found}. Give a text of at least {MIN_WORDS:,} words.")
    return words


def split(words):
    """Return the vocabulary, and windows of word ids to train on and to hold out."""
    common = [word for word, count in Counter(words).most_common(VOCABULARY - 1) if count > 1]
    vocabulary = ["<unknown>", *common]
    id_of = {word: index for index, word in enumerate(vocabulary)}
    ids = np.array([id_of.get(word, UNKNOWN) for word in words])
    windows = np.lib.stride_tricks.sliding_window_view(ids, CONTEXT + 1)
    held_out = np.arange(len(windows)) // 100 % 10 == 9  # every tenth passage
    return vocabulary, windows[~held_out], windows[held_out][:8192]


def train(model, windows, directory, workers):
    loader = nw.DataLoader(Windows(windows), batch_size=256, shuffle=True, num_workers=workers)
    steps = min(MAX_STEPS, MAX_EPOCHS * len(loader))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=5e-3, total_steps=steps)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    every = max(1, steps // 20)

    with nw.Checkpointer(directory, state, every=every) as checkpoints:
        if checkpoints.resumed:
            print(f"resumed at step {checkpoints.steps}", flush=True)
        for context, target in loader.batches(steps):
            loss = nn.functional.cross_entropy(model(context), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            checkpoints.step()
            if checkpoints.steps % every == 0:
                print(f"step {checkpoints.steps} of {steps}: loss {loss.item():.3f}", flush=True)


def perplexity(logits, targets):
    return nn.functional.cross_entropy(torch.as_tensor(logits), targets).exp().item()


def evaluate(model, path, vocabulary, training, held_out):
    """Compare the module with the exported file, which only ONNX Runtime reads."""
    contexts, targets = torch.tensor(held_out[:, :-1]), torch.tensor(held_out[:, -1])
    logits = onnxruntime.InferenceSession(path).run(None, {"context": contexts.numpy()})[0]
    counts = torch.tensor(np.bincount(training[:, -1], minlength=len(vocabulary))) + 1
    with torch.no_grad():
        print("\nheld-out perplexity")
        print(f"  unigram model  {perplexity(counts.log().expand(logits.shape), targets):8.2f}")
        print(f"  before export  {perplexity(model.eval()(contexts), targets):8.2f}")
        print(f"  after export   {perplexity(logits, targets):8.2f}")

    print("\nsuggestions from ONNX Runtime")
    logits[:, UNKNOWN] = -np.inf
    for row in np.linspace(0, len(contexts) - 1, 5, dtype=int):
        context = " ".join(vocabulary[index] for index in contexts[row])
        best = [vocabulary[index] for index in np.argsort(-logits[row])[:3]]
        print(f"  {context} -> {' | '.join(best)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: the Python reference")
    parser.add_argument("--out", type=Path, default="runs/next_word", help="the run's folder")
    parser.add_argument("--workers", type=int, default=1, help="loader processes")
    args = parser.parse_args()

    vocabulary, training, held_out = split(read_words(args.text))
    print(f"{len(training):,} training windows, {len(vocabulary):,} words", flush=True)
    torch.manual_seed(0)
    model = NextWord(len(vocabulary))
    train(model, training, args.out / "checkpoints", args.workers)

    samples = [(contexts,) for contexts in torch.tensor(training[:1024, :-1]).split(256)]
    path = args.out / "model.onnx"
    print(f"\n{nw.export(model, path, samples=samples, bits=8, output_names=['logits'])}")
    (args.out / "vocabulary.txt").write_text("\n".join(vocabulary) + "\n", encoding="utf-8")
    evaluate(model, path, vocabulary, training, held_out)


if __name__ == "__main__":
    try:
        main()
    except nw.NetwrightError as error:
        sys.exit(f"error: {error}")
