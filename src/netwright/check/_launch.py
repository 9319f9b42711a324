"""Run a user's script once for `netwright check`, and leave none of its processes behind."""

import os
import shlex
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from netwright.check._records import PLAN, Plan, Record, Trace
from netwright.errors import ArgumentError, CheckpointError

_TICK = 0.05
_LINES_SHOWN = 30
_OBSERVED = {"NETWRIGHT_OBSERVER": "netwright.check._probe:Probe", "PYTHONUNBUFFERED": "1"}
_decode = msgspec.json.Decoder(Record | None).decode


class Outcome:
    """What one start of the script has recorded on each rank, and what went wrong, if anything."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[Path, int] = {}
        self._running: set[int] | None = None
        self.ranks: Trace = {}
        self.step = 0
        self.failure: str | None = None

    def whole(self, when: str = "") -> Trace:
        if self.failure is not None:
            raise CheckpointError(when + self.failure)
        return dict(sorted(self.ranks.items()))

    def read(self) -> bool:
        """Take in the whole lines that the ranks have added, and say whether there were any."""
        before = {**self._read}
        for file in self._folder.glob("*.jsonl"):
            rank, size = map(int, file.stem.split("-of-"))
            self._running = set(range(size)) if self._running is None else self._running
            records = self.ranks.setdefault(rank, [])
            with file.open("rb") as lines:
                lines.seek(self._read.setdefault(file, 0))
                while (line := lines.readline()).endswith(b"\n"):
                    self._read[file] += len(line)
                    if (record := _decode(line)) is None:
                        self._running.discard(rank)
                    else:
                        records.append(record)
                        self.step = record.step if record.event == "step" else self.step
        return self._read != before

    def has_halted(self) -> bool:
        return self._running == set()

    def progress(self) -> str:
        if self.step:
            return f"after step {self.step}"
        return "before its first step" if self.ranks else "before it reached a checkpoint"

    def advice(self) -> str:
        if self.step:
            return "Its training loop did not end normally. Look for an exception that it catches."
        if self.ranks:
            return "Call the Checkpointer's step() at the end of the loop's body."
        return (
            "It must use nw.Checkpointer, Lightning with ExactResume, or netwright's Trainer, on "
            "this machine and with this version of netwright."
        )


@dataclass
class Launcher:
    """Starts scripts from one thread, with more variables in their environment."""

    thread: Executor
    environment: Mapping[str, str]
    timeout: float

    def run(self, command: Sequence[str], plan: Plan, on_step: Callable[[int], None]) -> Outcome:
        """Run `command` until all its ranks have halted, or it ends, or takes no step in time."""
        folder = Path(plan.records)
        folder.mkdir()
        marker = msgspec.json.encode(plan).decode()
        outcome = Outcome(folder)
        family = _Family(marker)
        with ExitStack() as stack:
            stack.callback(family.kill)  # in case Ctrl-C interrupts the other call
            starting = self.thread.submit(
                subprocess.Popen,
                command,
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context(open(folder / "output", "wb")),
                stderr=subprocess.STDOUT,
                env={**os.environ, **self.environment, **_OBSERVED, PLAN: marker},
                start_new_session=True,  # Ctrl-C reaches only us, and nothing saves on it
            )
            try:
                process = starting.result()
            except OSError as error:
                raise ArgumentError(
                    f"{command[0]} cannot be started: {error.strerror}. Give the whole command "
                    "after --, as in: netwright check -- python train.py"
                ) from None
            family.known.add(psutil.Process(process.pid))
            stack.callback(process.poll)
            stack.callback(family.kill)
            problem = self._watch(process.poll, family, outcome, on_step)
        if problem is not None:
            outcome.failure = f"`{shlex.join(command)}` {problem}\n{_tail(folder / 'output')}"
        return outcome

    def _watch(
        self,
        poll: Callable[[], int | None],
        family: "_Family",
        outcome: Outcome,
        on_step: Callable[[int], None],
    ) -> str | None:
        # Time is counted in ticks, so that it stands still while the machine sleeps.
        waited = idle = used = 0.0
        while waited <= self.timeout and idle <= self.timeout / 3:
            status = poll()
            if outcome.read():
                waited = idle = 0.0
                on_step(outcome.step)
            if outcome.has_halted():
                return None
            if status:
                how = f"signal {-status}" if status < 0 else f"status {status}"
                return f"failed with {how} {outcome.progress()}."
            if status == 0:
                return f"ended {outcome.progress()}. {outcome.advice()}"
            time.sleep(_TICK)
            waited += _TICK
            idle += _TICK
            if round(waited / _TICK) % 10 == 0 and (now := family.cpu_seconds()) > used + 0.5:
                idle = 0.0
                used = now
        how = f"been idle for {idle:.0f}" if waited < self.timeout else f"run on for {waited:.0f}"
        advice = "" if outcome.step else f" {outcome.advice()}"
        return (
            f"hangs {outcome.progress()}: it has {how} seconds without a step. If it only needs "
            f"longer, raise --timeout.{advice}"
        )


class _Family:
    """The known processes, those below them, and orphans that have the plan's `marker`."""

    def __init__(self, marker: str) -> None:
        self._marker = marker
        self._spared: set[psutil.Process] = set()  # gone, or not ours to signal
        self.known: set[psutil.Process] = set()

    def _alive(self) -> list[psutil.Process]:
        for member in [*self.known]:
            with suppress(psutil.Error):
                self.known.update(member.children(recursive=True))
        return [*filter(_is_alive, self.known - self._spared)]

    def _with_orphans(self) -> list[psutil.Process]:
        for other in psutil.process_iter():
            with suppress(psutil.Error):
                if other.environ().get(PLAN) == self._marker:
                    self.known.add(other)
        return self._alive()

    def cpu_seconds(self) -> float:
        total = 0.0
        for member in self._alive():
            with suppress(psutil.Error):
                total += sum(member.cpu_times()[:4])  # its own, and its ended children's
        return total

    def kill(self) -> None:
        """Return once a search finds no member. One may fork and exit while we look."""
        while self._with_orphans():
            # Stopped first, so that none sees another die, and reacts by starting a new one.
            for end in psutil.Process.suspend, psutil.Process.kill:
                for member in self._alive():
                    try:
                        end(member)
                    except psutil.Error:
                        self._spared.add(member)
            time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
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
