"""What running a file costs on this machine: time beside the original, and memory."""

import pickle
import statistics
import subprocess
import sys
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from netwright._onnx.runtime import Session

# Only a new process shows a peak of its own. The pickle is the batch that we send it.
_MEMORY_PROBE = """
import pickle, sys
import onnxruntime
def kilobytes(field):
    return int(open("/proc/self/status").read().split(field)[1].split()[0])
batch = pickle.load(sys.stdin.buffer)
before = kilobytes("VmRSS:")
onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"]).run(None, batch)
print(1024 * (kilobytes("VmHWM:") - before))
"""


class Costs(NamedTuple):
    latency: float
    original_latency: float
    memory: int | None
    original_memory: int | None


def costs(path: Path, original: Path, batch: Mapping[str, object], mapped: Path | None) -> Costs:
    memory = [_memory(file, batch) for file in (path, original)]
    sessions = [Session(file) for file in (mapped or path, original)]
    seconds: tuple[list[float], ...] = [], []
    deadline = time.perf_counter() + 0.3
    while len(seconds[0]) < 4 or (time.perf_counter() < deadline and len(seconds[0]) < 50):
        for own, session in zip(seconds, sessions, strict=True):
            start = time.perf_counter()
            session.run(batch)
            own.append(time.perf_counter() - start)
    new, old = (statistics.median(own[1:]) for own in seconds)
    return Costs(new, old, memory[0], memory[1])


def gzipped_size(path: Path) -> int:
    """Return the bytes that a web server sends for a model and the data file beside it."""
    size = 0
    for file in path.parent.iterdir():
        compressor = zlib.compressobj(wbits=31)
        with file.open("rb") as source:
            while block := source.read(1 << 24):
                size += len(compressor.compress(block))
        size += len(compressor.flush())
    return size


def _memory(path: Path, batch: Mapping[str, object]) -> int | None:
    if sys.platform != "linux":
        return None
    command = [sys.executable, "-P", "-c", _MEMORY_PROBE, str(path)]
    result = subprocess.run(command, input=pickle.dumps(dict(batch)), capture_output=True)
    return None if result.returncode else int(result.stdout)
