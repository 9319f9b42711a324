"""Count one-step resumes that differ from an unbroken run, with and without the MKL warm-up.

The race shows only on Intel processors, with two threads really running: use an idle machine.
`python -m benchmarks.first_call SECONDS` counts for that long. On other processors it only prints
its counts, and leaves the stored result alone.
"""

import gc
import os
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
import torch._dynamo  # the first optimizer would import it in every process

import netwright as nw
from benchmarks.harness import publish
from netwright._state import _environment, _run_state

IS_INTEL = "Intel" in str(_environment.describe()["processor"])


def train(folder: Path, stop: int, *, save: bool = False) -> int:
    """Return a checksum of the weights after step `stop`."""
    torch.manual_seed(0)
    model = torch.nn.Linear(512, 256, bias=False)
    optimizer = torch.optim.AdamW(model.parameters())
    checkpoints = nw.Checkpointer(folder, {"model": model, "optimizer": optimizer}).__enter__()
    while checkpoints.steps < stop:
        model(torch.rand(8, 512)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        checkpoints.step()
    if save:
        checkpoints.save()
    return zlib.crc32(model.weight.detach().numpy().tobytes())


def forked(work: Callable[[], int], *, warm: bool = True) -> int:
    """Run `work` in a process that has done no maths yet, as a restarted script has not."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            if not warm:
                _run_state.warm_up = lambda: None
            os.write(writer, b"%d" % work())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with open(reader, "rb") as result:
        return int(result.read())


def main(seconds: float = 80 if IS_INTEL else 2) -> None:
    with tempfile.TemporaryDirectory() as name:
        nw.save(torch.empty(0), Path(name, "empty"))  # imports what each trial would have to
        nw.load(Path(name, "empty"))
        gc.freeze()
        expected = forked(lambda: train(Path(name, "unbroken"), 2))
        forked(lambda: train(Path(name, "killed"), 1, save=True))
        trials, differing, end = 0, {False: 0, True: 0}, time.monotonic() + seconds
        while time.monotonic() < end:
            trials += 1
            for warm in differing:
                found = forked(lambda: train(Path(name, "killed"), 2), warm=warm)
                differing[warm] += found != expected
    gc.unfreeze()  # or Triton's bindings report all their objects as leaked
    if not IS_INTEL:
        print(
            f"Of {trials} resumes, {differing[False]} differ cold and {differing[True]} warmed up."
        )
        return
    publish(
        "first_call-resumes",
        title="Resumes that differ on an Intel processor",
        method="""Each trial is a new process with two threads. It resumes a run of AdamW on 131,072
            weights, takes one step, and compares the weights with an unbroken run's. Trials with
            and without the warm-up of MKL's vector functions alternate.""",
        rows=[
            {"Warm-up": "with" if warm else "without", "Resumes": f"{trials:,}", "Differ": str(n)}
            for warm, n in differing.items()
        ],
        packages=["torch"],
    )


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
