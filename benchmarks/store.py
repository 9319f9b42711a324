"""Listing, reading and averaging a small and a large run, on a disk and on S3.

`python -m benchmarks.store disk` and `python -m benchmarks.store s3` do one part.
"""

import itertools
import logging
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

import netwright as nw
from benchmarks.harness import interleave, publish
from netwright.archive._internal import Layout, Snapshot


def fill(folder: Path, count: int) -> None:
    """Save one checkpoint, and write it again under other steps without waiting for the disk."""
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4)))
    with nw.Checkpointer(folder, {"model": model}) as run:
        state = nw.load(run.save())
    snapshot = Snapshot(state)
    for step in range(count):
        note = f'{{"steps": {step}, "metrics": {{"loss": {1 / (step + 1)}}}}}'
        layout = Layout.standalone(snapshot.table, snapshot.blocks, {"netwright.note.run": note})
        layout.write(folder / f"step-{step:09d}.safetensors")


def tasks(run: str, scratch: Path) -> dict:
    def command(*words):
        arguments = [sys.executable, "-m", "netwright", *words]
        return partial(
            subprocess.run, arguments, check=True, stdout=subprocess.DEVNULL, cwd=scratch
        )

    weights = "--key", "model", "-o", "out.safetensors"
    return {
        "`nw.checkpoints`": partial(nw.checkpoints, run),
        '`nw.load(key="model")`': partial(nw.load, run, key="model"),
        "`inspect`": command("inspect", run),
        "`convert --key`": command("convert", run, *weights),
        "`diff --key`": command("diff", run, "out.safetensors", "--key", "model"),
        "`average --last 3`": command("average", run, *weights),
        "`verify`": command("verify", run),
    }


def on_disk(scratch: Path) -> None:
    rows: dict[str, dict] = {}
    for count in 10, 10_000:
        fill(run := scratch / str(count), count)
        rounds = {"rounds": 3, "warmup": 1} if count < 100 else {"rounds": 1, "warmup": 0}
        for task, seconds in interleave(tasks(str(run), scratch), **rounds).items():
            rows.setdefault(task, {"Task": task})[f"{count:,} checkpoints, ms"] = seconds * 1e3
    publish(
        "store-disk",
        title="A run on a disk",
        method="Each checkpoint has 8 tensors and a metric. A command's time includes its start.",
        rows=[*rows.values()],
        packages=["torch"],
    )


def saving(scratch: Path) -> None:
    rows = []
    policies = {
        "keep=None": {"keep": None},
        "keep_every=1, keep_best": {"keep_every": 1, "keep_best": ("loss", "min", 3)},
    }
    for number, (label, policy) in enumerate(policies.items()):
        with ExitStack() as stack:
            rivals = {}
            for count in 150, 1500:
                fill(folder := scratch / f"saving-{number}-{count}", count)
                model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4)))
                run = stack.enter_context(nw.Checkpointer(folder, {"model": model}, **policy))
                rivals[count] = lambda run=run: (run.step(), run.save())
            seconds = interleave(rivals, rounds=41, warmup=2)
        row = {"Retention": f"`{label}`"} | {f"{n:,} kept, ms": s * 1e3 for n, s in seconds.items()}
        rows.append(row | {"Ratio": seconds[1500] / seconds[150]})
    publish(
        "store-saving",
        title="A save among many checkpoints",
        method="One `save()` of a tiny model, until it is durable and pruning is done.",
        rows=rows,
        packages=["torch"],
    )


def averaging(scratch: Path) -> None:
    weights = {f"layer{n}.weight": torch.rand(1000, 1250) for n in range(20)}
    with nw.Checkpointer(run := scratch / "large", {"model": weights}, every=1) as checkpoints:
        for step in range(3):
            torch.save({"model": weights}, scratch / f"{step}.pt")
            checkpoints.step()
    by_hand = (
        "import os, torch, safetensors.torch\n"
        "states = [torch.load(f'{n}.pt', mmap=True)['model'] for n in range(3)]\n"
        "mean = {k: (sum(s[k].double() for s in states) / 3).float() for k in states[0]}\n"
        "safetensors.torch.save_file(mean, 'peer.safetensors')\n"
        "os.fsync(os.open('peer.safetensors', os.O_RDONLY))"
    )
    commands = {
        "own": ["-m", "netwright", "average", run, "-o", "own.safetensors"],
        "peer": ["-c", by_hand],
    }
    start = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL, cwd=scratch)
    rivals = {name: partial(start, [sys.executable, *words]) for name, words in commands.items()}
    seconds = interleave(rivals, rounds=3)
    row = {"Weights": "3 × 100 MB", "netwright, ms": seconds["own"] * 1e3}
    row |= {"torch, ms": seconds["peer"] * 1e3, "Speed ×": seconds["peer"] / seconds["own"]}
    publish(
        "store-averaging",
        title="Averaging",
        method="""`netwright average` beside a script that maps `.pt` files and sums in float64, as
        timm's does. Both times include the process's start. Only netwright checks the bytes.""",
        rows=[row],
        packages=["torch", "safetensors"],
    )


def on_s3(scratch: Path) -> None:
    from moto.s3.models import s3_backends
    from moto.server import ThreadedMotoServer

    requests = itertools.count()
    log = logging.getLogger("werkzeug")
    log.addFilter(lambda _: next(requests) < 0)
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ |= {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    backend, rows = s3_backends["123456789012"]["aws"], {}
    for count in 10, 1000:
        fill(folder := scratch / f"upload-{count}", count)
        backend.create_bucket(bucket := f"bucket-{count}", "us-east-1")
        for file in folder.glob("step-*"):
            backend.put_object(bucket, f"run/{file.name}", file.read_bytes())
        nw.load(f"s3://{bucket}/run/{file.name}")
        for task, do in tasks(f"s3://{bucket}/run", scratch).items():
            if task == "`verify`" and count > 100:
                continue
            first = next(requests)
            began = time.perf_counter()
            do()
            row = rows.setdefault(task, {"Task": task})
            row[f"{count:,} checkpoints, ms"] = (time.perf_counter() - began) * 1e3
            row[f"Requests for {count:,}"] = next(requests) - first - 1
    server.stop()
    publish(
        "store-s3",
        title="A run on S3",
        method="""Such runs in moto's server on loopback, which takes most of the time, so the
        number of requests says more about a real store. Headers are fetched 16 at a time. `verify`
        makes several requests for each checkpoint, and is left out of the large run.""",
        rows=[*rows.values()],
        packages=["s3fs", "moto"],
    )


if __name__ == "__main__":
    parts = {"disk": [on_disk, saving, averaging], "s3": [on_s3]}
    with tempfile.TemporaryDirectory() as temporary:
        for part in sys.argv[1:] or parts:
            for measure in parts[part]:
                measure(Path(temporary))
