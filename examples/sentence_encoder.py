"""Turn MiniLM, which gives a vector for each token, into a fast net that gives one for a sentence.

The fast file is calibrated on a text with one sentence on each line, like those it will encode.
Needs `pip install huggingface_hub tokenizers`, and downloads 90 MB.
"""

import argparse
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import netwright as nw

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = ["A cat sleeps on the sofa.", "The kitten is having a nap.", "Rates rose again."]
BATCH, FEWEST, MOST = 8, 32, 256


def pooled(op, hidden, mask):
    """Average the real tokens' vectors, and scale the result to length one."""
    weights = op.Unsqueeze(op.Cast(mask, to="float32"), axes=[-1])
    total = op.ReduceSum(op.Mul(hidden, weights), axes=[1], keepdims=0)
    count = op.Max(op.ReduceSum(weights, axes=[1], keepdims=0), 1e-9)
    mean = op.Div(total, count)
    return op.Div(mean, op.Max(op.ReduceL2(mean, axes=[1]), 1e-12))


def read_sentences(path):
    """Return a file's different lines, or without one the sentences of the Python reference."""
    if path is None:
        text = " ".join(" ".join(topics.values()).split())
        return sorted(set(re.findall(r"(?<=\. )[A-Z][a-z]+ [\w ,;()\-]{25,200}\.", text)))
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"error: {path} cannot be read: {error.strerror}. Give the path of a text file.")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {path} is not UTF-8 at byte {error.start}. Save it as UTF-8 text.")
    if "\0" in text:
        sys.exit(f"error: {path} holds NUL bytes, as UTF-16 does. Save it as UTF-8 text.")
    # A repeated line counts once, or the held-out samples would not be new to the quantiser.
    lines = list(dict.fromkeys(filter(None, map(str.strip, text.splitlines()))))
    if len(lines) < FEWEST:
        sys.exit(f"error: {path} has {len(lines)} different lines. Give {FEWEST} or more.")
    return lines


def tokenize(sentences, tokenizer=None):
    tokenizer = tokenizer or Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    rows = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([row.ids for row in rows]),
        "attention_mask": np.array([row.attention_mask for row in rows]),
        "token_type_ids": np.array([row.type_ids for row in rows]),
    }


def batches(sentences):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    some = [sentences[n] for n in np.random.default_rng(0).permutation(len(sentences))[:MOST]]
    return [tokenize(some[n : n + BATCH], tokenizer) for n in range(0, len(some), BATCH)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: the Python reference")
    parser.add_argument("--out", type=Path, default="runs/sentence_encoder", help="a folder")
    parser.add_argument("--max-error", type=float, default=0.05, help="of the vectors")
    parser.add_argument("--no-search", action="store_true", help="use int8 throughout, unbudgeted")
    args = parser.parse_args()
    samples = batches(read_sentences(args.text))
    path, fast = args.out / "model.onnx", args.out / "fast.onnx"
    args.out.mkdir(parents=True, exist_ok=True)

    net = nw.Net.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    net.add_output("embedding", pooled, inputs=["last_hidden_state", "attention_mask"])
    net.cut(outputs=["embedding"]).save(path)
    print(f"wrote {path}; making it faster", flush=True)

    how = {"bits": 8} if args.no_search else {"max_error": args.max_error}
    print(f"\n{nw.export(path, fast, samples=samples, optimize='speed', **how)}")

    feeds = tokenize(SENTENCES)
    before, after = (nw.Net.load(file).run(feeds)["embedding"] for file in (path, fast))
    print("\nsimilarity to the first sentence\n  float32    fast")
    for sentence, *both in zip(SENTENCES, before @ before[0], after @ after[0], strict=True):
        print("  {:7.2f} {:7.2f}  {}".format(*both, sentence))


if __name__ == "__main__":
    try:
        main()
    except nw.NetwrightError as error:
        sys.exit(f"error: {error}")
