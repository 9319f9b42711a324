"""Files of documents whose tokens are all different, and what rows of them hold."""

import csv
import gzip
import io
import json
import tarfile

import pyarrow
import pyarrow.parquet

SUFFIXES = ["jsonl", "jsonl.gz", "jsonl.zst", "txt", "csv", "parquet", "tar", "tar.gz", "tar.zst"]
PAD = 1


def write(path, texts):
    """Write one sample for each text, in the format of the path's suffixes."""
    kind, *codec = path.suffixes
    file = io.BytesIO()
    if kind == ".jsonl":
        file.write("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
    elif kind == ".txt":
        file.write("".join(f"{text}\n" for text in texts).encode())
    elif kind == ".csv":
        csv.writer(lines := io.StringIO()).writerows([["text"], *([text] for text in texts)])
        file.write(lines.getvalue().encode())
    elif kind == ".parquet":
        table = pyarrow.table({"text": pyarrow.array(texts, pyarrow.string())})
        pyarrow.parquet.write_table(table, file, row_group_size=max(7, len(texts) // 5))
    else:
        with tarfile.open(fileobj=file, mode="w") as tar:
            for key, text in enumerate(texts):
                member = tarfile.TarInfo(f"{key}.text")
                member.size = len(text.encode())
                tar.addfile(member, io.BytesIO(text.encode()))
    data = file.getvalue()
    if codec:
        data = gzip.compress(data) if codec == [".gz"] else pyarrow.compress(data, "zstd", True)
    path.write_bytes(data)
    return path


def text_of(sample):
    text = sample if isinstance(sample, str) else sample["text"]
    return text if isinstance(text, str) else text.decode()


def document(number, size, filler=0):
    return f"{number} {size} {'x' * filler}"


def tokenize(sample):
    """Document `n` has the ids from `(n + 1) * 10**6` on."""
    number, size = map(int, text_of(sample).split()[:2])
    return list(range((number + 1) * 10**6, (number + 1) * 10**6 + size))


def tokens_of(rows):
    """Return the tokens of some rows or batches, after checking their positions and labels."""
    tokens = []
    for row in rows:
        ids, positions, labels = (row[key].flatten().tolist() for key in row)
        length = row["input_ids"].shape[-1]
        for place, token in enumerate(ids):
            goes_on = place % length and token == ids[place - 1] + (token != PAD)
            assert positions[place] == (positions[place - 1] + 1 if goes_on else 0)
            assert labels[place] == (token if goes_on and token != PAD else -100)
        tokens += [token for token in ids if token != PAD]
    return tokens
