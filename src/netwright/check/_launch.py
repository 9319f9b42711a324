"""Run a user's script once for `netwright check`, and leave none of its processes behind."""

import json
import os
import shlex
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from netwright.check._records import PLAN, Plan, Record
from netwright.errors import ArgumentError

_TICK = 0.05
_LINES_SHOWN = 30
_OBSERVED = {"NETWRIGHT_OBSERVER": "netwright.check._probe:Probe", "PYTHONUNBUFFERED": "1"}


@dataclass
class Outcome:
    """What one start of the script recorded on each rank, and what went wrong, if anything."""

    ranks: dict[int, list[Record]] = field(default_factory=dict)
    failure: str | None = None


def launch(
    command: Sequence[str],
    environment: Mapping[str, str],
    plan: Plan,
    timeout: float,
    on_step: Callable[[int], None],
) -> Outcome:
    """Run `command` until all its ranks have halted, or it ends, or it takes no step in time."""
    folder = Path(plan["records"])
    folder.mkdir()
    marker = json.dumps(plan)
    with open(folder / "output", "wb") as output:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **environment, **_OBSERVED, PLAN: marker},
                start_new_session=True,  # Ctrl-C reaches only us, and nothing saves on it
            )
        except OSError as error:
            raise ArgumentError(
                f"{command[0]} cannot be started: {error.strerror}. Give the whole command after "
                "--, as in: netwright check -- python train.py"
            ) from None
    family = _Family(process.pid, marker)
    records = _Records(folder)
    with ExitStack() as stack:
        stack.callback(process.wait)
        stack.callback(family.kill)  # in case Ctrl-C interrupts the other call
        stack.callback(family.kill)
        problem = _watch(process, family, records, timeout, on_step)
    if problem is not None:
        problem = f"`{shlex.join(command)}` {problem}\n{_tail(folder / 'output')}"
    return Outcome(records.ranks, problem)


def _watch(
    process: "subprocess.Popen[bytes]",
    family: "_Family",
    records: "_Records",
    timeout: float,
    on_step: Callable[[int], None],
) -> str | None:
    # Time is counted in ticks, so that it stands still while the machine sleeps or we are stopped.
    waited = idle = used = 0.0
    while True:
        status = process.poll()
        if records.read():
            waited = idle = 0.0
            on_step(records.step or 0)
        if records.have_halted():
            return None
        if status:
            how = f"signal {-status}" if status < 0 else f"status {status}"
            return f"failed with {how} {records.progress()}."
        if status == 0:
            return f"ended {records.progress()}. {records.advice()}"
        time.sleep(_TICK)
        waited += _TICK
        idle += _TICK
        if round(waited / _TICK) % 10 == 0 and (now := family.cpu_seconds()) > used + 0.5:
            idle = 0.0
            used = now
        if waited > timeout or idle > timeout / 3:
            how = f"been idle for {idle:.0f}" if waited < timeout else f"run on for {waited:.0f}"
            advice = "" if records.step else f" {records.advice()}"
            return (
                f"hangs {records.progress()}: it has {how} seconds without a step. If it only "
                f"needs longer, raise --timeout.{advice}"
            )


class _Records:
    """Follows the files that the ranks append to."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._size = 0
        self._read: dict[Path, int] = {}
        self.ranks: dict[int, list[Record]] = {}
        self.step: int | None = None

    def read(self) -> bool:
        """Take in the new whole lines, and say whether there were any."""
        is_new = False
        for file in self._folder.glob("*.jsonl"):
            rank, self._size = map(int, file.stem.split("-of-"))
            with file.open("rb") as lines:
                lines.seek(self._read.get(file, 0))
                for line in filter(lambda line: line.endswith(b"\n"), lines.readlines()):
                    record: Record = json.loads(line)
                    self.ranks.setdefault(rank, []).append(record)
                    self._read[file] = self._read.get(file, 0) + len(line)
                    is_new = True
                    self.step = record["step"] if record["event"] == "step" else self.step
        return is_new

    def have_halted(self) -> bool:
        halted = [records for records in self.ranks.values() if records[-1]["event"] == "halt"]
        return len(halted) == self._size > 0

    def progress(self) -> str:
        if self.step is not None:
            return f"after step {self.step}"
        return "before its first step" if self.ranks else "before it reached a checkpoint"

    def advice(self) -> str:
        if self.step is not None:
            return "Its training loop did not end normally. Look for an exception that it catches."
        if self.ranks:
            return "Call the Checkpointer's step() at the end of the loop's body."
        return (
            "It must use nw.Checkpointer, Lightning with ExactResume, or netwright's Trainer, on "
            "this machine and with this version of netwright."
        )


class _Family:
    """The processes that descend from one, including those that have lost their parent."""

    def __init__(self, root: int, marker: str) -> None:
        self._marker = marker
        self._spared: set[psutil.Process] = set()  # gone, or not ours to signal
        self._known: set[psutil.Process] = set()
        with suppress(psutil.Error):
            self._known.add(psutil.Process(root))

    def _alive(self) -> list[psutil.Process]:
        for member in list(self._known):
            with suppress(psutil.Error):
                self._known.update(member.children(recursive=True))
        return [member for member in self._known - self._spared if _is_alive(member)]

    def cpu_seconds(self) -> float:
        total = 0.0
        for member in self._alive():
            with suppress(psutil.Error):
                total += sum(member.cpu_times()[:4])  # its own, and its ended children's
        return total

    def _adopt_orphans(self) -> None:
        for other in psutil.process_iter():
            with suppress(psutil.Error):
                if other.environ().get(PLAN) == self._marker:
                    self._known.add(other)

    def kill(self) -> None:
        """Return once a search finds no member. One may fork and exit while we look."""
        self._adopt_orphans()
        while members := self._alive():
            # Stopped first, so that none sees another die, and reacts by starting a new one.
            for end in psutil.Process.suspend, psutil.Process.kill:
                for member in members:
                    try:
                        end(member)
                    except psutil.Error:
                        self._spared.add(member)
                members = self._alive()
            time.sleep(0.01)
            self._adopt_orphans()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _tail(file: Path) -> str:
    with file.open("rb") as output:
        output.seek(max(0, file.stat().st_size - 64_000))
        lines = output.read().decode(errors="replace").rstrip().splitlines()
    if not lines:
        return "It printed nothing."
    # Torchrun's own report comes last and is long, and the script's error is what matters.
    own = (n for n, line in enumerate(lines) if "torch/distributed/elastic" in line[:120])
    lines = lines[: next((n for n in own if n > 2), None)]
    return "Its output ends:\n" + "\n".join(f"  | {line}" for line in lines[-_LINES_SHOWN:])
