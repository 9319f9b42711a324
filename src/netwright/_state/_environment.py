"""What the bits of a run depend on besides its state: versions, threads and processors."""

import functools
import platform
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

Environment = Mapping[str, str | int]

_FRAMEWORKS = "lightning", "transformers", "accelerate"


def describe() -> Environment:
    found: dict[str, str | int] = {
        "python": ".".join(platform.python_version_tuple()[:2]),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "threads": torch.get_num_threads(),
        "processor": _processor(),
    }
    for name in _FRAMEWORKS:
        if version := getattr(sys.modules.get(name), "__version__", None):
            found[name] = str(version)
    if torch.cuda.is_initialized():
        found["GPU"] = torch.cuda.get_device_name()
    return found


def warn_of_changes(source: str, saved: Environment) -> None:
    now = {key: value for key, value in describe().items() if key != "threads"}  # those are set
    changes = [f"{k} {saved[k]} (now {now[k]})" for k in saved if now.get(k, saved[k]) != saved[k]]
    if changes:
        warnings.warn(
            f"{source} was saved with {', '.join(changes)}. The run continues, but may round "
            "differently from an unbroken one. For the same bits, resume it as it was saved.",
            stacklevel=2,
        )


@functools.cache
def _processor() -> str:
    """Return what torch and MKL choose kernels by: the maker and the instruction set."""
    if (listing := Path("/proc/cpuinfo")).exists():
        with listing.open(encoding="utf-8", errors="replace") as lines:
            makers = (x.partition(":")[2].strip() for x in lines if x.startswith("vendor_id"))
            maker = next(makers, "")
    else:
        maker = platform.processor().rpartition(", ")[2]
    return f"{maker or platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
