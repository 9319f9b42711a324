"""Time rivals in turns, and record a table for docs/benchmarks.md."""

import ctypes
import gc
import json
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

RESULTS = Path(__file__).parent / "results"


def interleave(
    rivals: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 5,
    warmup: int = 1,
    before: Callable[[], object] | None = None,
) -> dict[str, float]:
    """Return each rival's median seconds. They run in turns, so drift hits them all alike.

    `before` runs untimed ahead of each call, and a call's result is freed untimed.
    """
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    gc.collect()
    for _ in range(warmup + rounds):
        for name, rival in rivals.items():
            if before:
                before()
            start = time.perf_counter()
            result = rival()
            seconds[name].append(time.perf_counter() - start)
            del result
    return {name: statistics.median(times[warmup:]) for name, times in seconds.items()}


def release_memory() -> None:
    """Hand freed memory back to the system (glibc), so that no rival reuses pages."""
    ctypes.CDLL(None).malloc_trim(0)


def peak_memory() -> int:
    """Return this process's peak resident bytes (Linux). Measure each rival in a new process."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def publish(
    name: str,
    *,
    title: str,
    method: str,
    rows: Sequence[Mapping[str, str | float]],
    packages: Sequence[str],
    plot: Sequence[str] = (),
) -> None:
    """Print a table and store it as results/NAME.json, where NAME is `<module>-<topic>`.

    `method` is Markdown. Each row maps column headings to cells, and its first cell labels it.
    Floats are shown to three digits. `plot` names numeric columns to draw as bars; a heading that
    ends in `×` is a ratio to the peer, where more is better. `packages` get their versions noted.
    """
    table = {
        "title": title,
        "method": " ".join(method.split()),
        "rows": list(rows),
        "plot": list(plot),
        "hardware": _hardware(),
        "versions": {"Python": platform.python_version()} | {p: version(p) for p in packages},
    }
    text = json.dumps(table, indent=1, ensure_ascii=False)
    (RESULTS / f"{name}.json").write_text(text + "\n", encoding="utf-8")
    print(f"{title}\n{markdown_table(rows)}\n", flush=True)


def markdown_table(rows: Sequence[Mapping[str, str | float]]) -> str:
    """Lay rows out under the union of their headings."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, ["---"] * len(headings)]
    lines += [[format_cell(row.get(heading, "")) for heading in headings] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def as_code(options: Mapping[str, object]) -> str:
    """Show keyword arguments as a call has them."""
    return f"`{', '.join(f'{name}={json.dumps(value)}' for name, value in options.items())}`"


def format_cell(value: str | float) -> str:
    """Show a number to three digits, or whole from 100 up."""
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _hardware() -> str:
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{cpu.strip(' :' + chr(9)) or platform.machine()}, {os.cpu_count()} cores, "
        f"{memory:.0f} GiB, {platform.system()}"
    )
