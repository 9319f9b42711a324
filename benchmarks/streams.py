"""Packed rows and built-in readers, beside Zephon and Hugging Face's streaming.

Name tables as arguments to measure only those. Times are CPU seconds of all threads.
"""

import itertools
import json
import pickle
import random
import sys
import sysconfig
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow.json
import pyarrow.parquet

import netwright as nw
from benchmarks.harness import peak_memory, publish

LENGTH = 1024
BATCH = 8


@cache
def lines() -> list[str]:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return [line for file in files for line in file.read_text("utf-8").splitlines(True)]


def write_corpus(folder: Path, megabytes: int, shards: int, median_lines: int = 40) -> Path:
    """Write JSON Lines whose documents are stretches of Python's library, of log-normal length."""
    rng = random.Random(0)
    folder.mkdir()
    for shard in range(shards):
        with open(folder / f"{shard:03}.jsonl", "w") as file:
            while file.tell() < megabytes * 1e6 / shards:
                start = rng.randrange(len(lines()))
                count = 1 + int(median_lines * rng.lognormvariate(0, 0.8))
                file.write(json.dumps({"text": "".join(lines()[start : start + count])}) + "\n")
    return folder


def trivial(sample: dict) -> list[int]:
    return [*sample["text"].encode(), 0]


@cache
def gpt2():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("openai-community/gpt2", model_max_length=10**9)


def real(sample: dict) -> list[int]:
    return [*gpt2().backend_tokenizer.encode_batch_fast([sample["text"]])[0].ids, 50256]


def alone(folder: Path, tokenize: Callable) -> Iterator[int]:
    for path in sorted(folder.glob("*.jsonl")):
        with open(path) as file:
            yield sum(len(tokenize(json.loads(line))) for line in file)


def packed(files: Path, tokenize: Callable) -> nw.DataLoader:
    rows = nw.data.Packed(nw.data.Shards(files), tokenize, length=LENGTH)
    return nw.DataLoader(rows, BATCH, seed=0)


def netwright(folder: Path, tokenize: Callable) -> Iterator[int]:
    return (batch["input_ids"].numel() for batch in packed(folder / "*.jsonl", tokenize))


def zephon_pipeline(folder: Path, tokenize: Callable):
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    source = StaticMixtureWorkSource([Dataset.from_path("a", str(folder))], {"a": 1.0}, 1024)
    pipeline = Pipeline(source)
    if tokenize is real:  # its own operator, which tokenises many documents in a call
        options = {"field": "text", "add_attention_mask": False, "special_tokens": "eos"}
        pipeline = pipeline.tokenize(gpt2(), **options)
    else:
        pipeline = pipeline.map_transform(lambda sample: {"input_ids": tokenize(sample)})
    return pipeline.pack_flat(LENGTH, algorithm="wrap").batch(BATCH).options(runner="inline")


def zephon(folder: Path, tokenize: Callable) -> Iterator[int]:
    batches = zephon_pipeline(folder, tokenize)
    return (it.to_training(return_labels=True)["input_ids"].numel() for it in batches)


def streaming(folder: Path, tokenize: Callable) -> Iterator[int]:
    """Transformers' recipe, which drops the end of every thousand documents."""
    import datasets
    import torch

    def group(batch: dict) -> dict:
        if tokenize is real:
            documents = gpt2()(batch["text"], return_attention_mask=False)["input_ids"]
        else:
            documents = [tokenize({"text": text}) for text in batch["text"]]
        ids = np.fromiter(itertools.chain.from_iterable(documents), np.int64)
        return {"input_ids": list(ids[: len(ids) // LENGTH * LENGTH].reshape(-1, LENGTH))}

    stream = datasets.IterableDataset.from_json([*map(str, sorted(folder.glob("*.jsonl")))])
    rows = stream.shuffle(seed=0).map(group, batched=True, remove_columns=["text"])
    return (batch["input_ids"].numel() for batch in torch.utils.data.DataLoader(rows, BATCH))


def cpu(work: Callable[[], object]) -> tuple[float, object]:
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def epoch(rival: Callable, folder: Path, tokenize: Callable) -> int:
    return sum(rival(folder, tokenize))


def indexed(folder: Path) -> Path:
    from zephon.build_index import build_index

    build_index("jsonl", folder, progress=False)
    return folder


def throughput(scratch: Path) -> list[dict]:
    rivals = {"alone": alone, "Zephon": zephon, "datasets": streaming, "netwright": netwright}
    rows = []
    for label, tokenize, megabytes, median in [
        ("Bytes, 2 kB a document", trivial, 16, 40),
        ("Bytes, 0.2 kB a document", trivial, 4, 3),
        ("GPT-2, 2 kB a document", real, 4, 40),
    ]:
        folder = indexed(write_corpus(scratch / str(len(rows)), megabytes, 8, median))
        rates = dict.fromkeys(rivals, 0.0)
        for _, (name, rival) in itertools.product(range(3), rivals.items()):
            seconds, tokens = cpu(partial(epoch, rival, folder, tokenize))
            rates[name] = max(rates[name], tokens / seconds / 1e6)
        rows.append(
            {"Tokeniser": label}
            | {f"{name}, million/s": rate for name, rate in rates.items()}
            | {"Over Zephon ×": rates["netwright"] / rates["Zephon"]}
            | {"Cost over alone": rates["alone"] / rates["netwright"]}
        )
    return rows


def late_resume(label: str, make: Callable, save: str, load: str, steps: int) -> dict:
    first = make()
    batches = iter(first)
    reading, _ = cpu(lambda: deque(itertools.islice(batches, steps), 0))
    state = getattr(first, save)()

    def resume() -> object:
        second = make()
        getattr(second, load)(state)
        return next(iter(second))

    resuming = min(cpu(resume)[0] for _ in range(2))
    return {
        "Loader": label,
        "Reading that far, s": reading,
        "Resuming, s": resuming,
        "Reading over resuming": reading / resuming,
        "State, kB": len(pickle.dumps(state)) / 1e3,
    }


def resuming(scratch: Path) -> list[dict]:
    rows = []
    ours = "state_dict", "load_state_dict"
    for megabytes in 20, 200:
        folder = write_corpus(scratch / f"{megabytes}", megabytes, 1)
        table = pyarrow.json.read_json(folder / "000.jsonl")
        steps = int(0.9 * table["text"].nbytes / LENGTH / BATCH)
        paths = {"JSON Lines": folder / "000.jsonl"}
        if megabytes == 20:
            theirs = partial(zephon_pipeline, indexed(folder), trivial)
            label = "Zephon, 20 MB of JSON Lines"
            rows.append(late_resume(label, theirs, "checkpoint", "restore", steps))
        else:
            paths["Parquet"] = scratch / "one.parquet"
            pyarrow.parquet.write_table(table, paths["Parquet"], row_group_size=5000)
        for kind, path in paths.items():
            label = f"{megabytes} MB of {kind}"
            rows.append(
                late_resume(f"Packed, {label}", partial(packed, path, trivial), *ours, steps)
            )
            plain = partial(lambda path: nw.DataLoader(nw.data.Shards(path), 64, seed=0), path)
            rows.append(late_resume(f"Shards, {label}", plain, *ours, len(table) * 9 // 640))
    return rows


def memory_of(folder: Path) -> float:
    list(nw.DataLoader(nw.data.Packed([{"text": "a"}], trivial, length=2)))  # imports what is lazy
    before = peak_memory()
    sum(netwright(folder, trivial))
    return (peak_memory() - before) / 1e6


def memory(scratch: Path) -> list[dict]:
    rows = []
    for megabytes in 20, 200:
        folder = write_corpus(scratch / f"{megabytes}", megabytes, megabytes // 10)
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            rise = pool.submit(memory_of, folder).result()
        rows.append({"Corpus": f"{megabytes} MB", "Rise in peak memory, MB": rise})
    return rows


TABLES = {
    "streams-1-packing": lambda scratch: {
        "title": "Packing text into rows",
        "method": """Tokens a CPU second, the best of three epochs over 8 files of JSON Lines,
        shuffled, in batches of 8 rows of 1,024. "alone" is `json.loads` and the tokeniser, with
        no packing. The byte tokeniser returns a list. Zephon has its index built beforehand, and
        runs inline. With GPT-2 the peers tokenise in batches, and the tokeniser takes most of
        everybody's time.""",
        "rows": throughput(scratch),
        "packages": ["torch", "zephon", "datasets", "tokenizers"],
        "plot": ["Over Zephon ×"],
    },
    "streams-2-resume": lambda scratch: {
        "title": "Resuming late in a shard",
        "method": """CPU seconds from building the loader to the first batch, nine tenths into the
        epoch, with the byte tokeniser. The Parquet file has row groups of 5,000 documents.
        `Shards` has no `sizes`, so its reading includes the count. Zephon reads only the smaller
        shard, since the larger takes it over a minute.""",
        "rows": resuming(scratch),
        "packages": ["torch", "zephon", "pyarrow"],
    },
    "streams-3-memory": lambda scratch: {
        "title": "Memory of packing",
        "method": "One epoch with the byte tokeniser, in a new process. Each file has 10 MB.",
        "rows": memory(scratch),
        "packages": ["torch"],
    },
}

if __name__ == "__main__":
    for name in sys.argv[1:] or TABLES:
        with tempfile.TemporaryDirectory() as scratch:
            publish(name, **TABLES[name](Path(scratch)))
