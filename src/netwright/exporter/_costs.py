"""What running a file costs on this machine: time beside the original, and memory."""

import pickle
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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


def costs(path: Path, original: Path, batch: Mapping[str, Any]) -> dict[str, Any]:
    """Return the report's fields for latency and memory."""
    files = {"": path, "original_": original}
    found: dict[str, Any] = {f"{key}memory": _memory(file, batch) for key, file in files.items()}
    sessions = {key: Session(file) for key, file in files.items()}
    seconds: dict[str, list[float]] = {key: [] for key in files}
    deadline = time.perf_counter() + 0.3
    while len(seconds[""]) < 4 or (time.perf_counter() < deadline and len(seconds[""]) < 50):
        for key, session in sessions.items():
            start = time.perf_counter()
            session.run(batch)
            seconds[key].append(time.perf_counter() - start)
    return found | {f"{key}latency": statistics.median(s[1:]) for key, s in seconds.items()}


def _memory(path: Path, batch: Mapping[str, Any]) -> int | None:
    if sys.platform != "linux":
        return None
    command = [sys.executable, "-P", "-c", _MEMORY_PROBE, str(path)]
    result = subprocess.run(command, input=pickle.dumps(dict(batch)), capture_output=True)
    return None if result.returncode else int(result.stdout)
