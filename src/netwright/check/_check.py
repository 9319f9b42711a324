"""Find out whether a user's unchanged script resumes bit for bit, by killing and resuming it.

The script runs twice unbroken, and then once as a chain of restarts. Every entry of its state is
compared at every step. Its checkpoints go to a scratch directory.
"""

import logging
import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Literal

from netwright.check import _causes, _files, _rank_causes
from netwright.check._causes import Difference, Runs, Trace
from netwright.check._launch import Outcome, launch
from netwright.check._records import Plan, Record
from netwright.errors import ArgumentError, CheckpointError

Progress = Callable[[str, int, int], None]

_LAUNCHER = re.compile(r"\b(torchrun|torch\.distributed\.\w+|accelerate launch)( |$)")
_log = logging.getLogger("netwright")


@dataclass
class Report:
    """The verdict, the first difference if there is one, and how far the check looked."""

    verdict: Literal["exact", "differs", "nondeterministic"]
    step: int | None = None
    entry: str | None = None
    rank: int | None = None
    values: list[str] | None = None  # in the two runs, where they are short enough to show
    cause: str | None = None
    steps: int = 0
    finished: bool = False  # the run ended within those steps
    kills: list[int] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)  # at the start, and after each kill
    epoch_end: int | None = None
    notes: list[str] = field(default_factory=list)


def check(
    command: Sequence[str],
    *,
    steps: int | None,
    ranks: Sequence[int],
    timeout: float,
    progress: Progress,
) -> Report:
    """Check `steps` steps, or as many as are cheap. A script that fails raises CheckpointError.

    With `ranks`, the script runs under torchrun, on the next of those numbers after each kill.
    """
    if ranks and _LAUNCHER.search(" ".join(command[:3])):
        raise ArgumentError(
            "With --ranks, check starts torchrun itself. Give the command of one process, as in: "
            "netwright check --ranks 1,3,2 -- python train.py"
        )
    with _files.protected() as (scratch, environment):
        return _Check(command, ranks, scratch, environment, timeout, progress).run(steps)


@dataclass
class _Check:
    command: Sequence[str]
    ranks: Sequence[int]
    scratch: Path
    environment: dict[str, str]
    timeout: float
    progress: Progress
    launches: int = 0
    stop: int | None = None  # the last step, once the first run has found it
    kills: list[int] = field(default_factory=list)

    def run(self, steps: int | None) -> Report:
        first = _whole(self._launch("Run 1, unbroken", "first", steps=steps), "")
        records = [record for record in first[0] if record["event"] == "step"]
        has_ended = first[0][-1]["event"] == "end"
        ends = (a["step"] for a, b in pairwise(records) if a["epoch"] != b["epoch"])
        report = Report("exact", steps=len(records), finished=has_ended, epoch_end=next(ends, None))
        self.stop = records[-1]["step"] + has_ended  # one that goes on is to be seen doing so
        self.kills = _kill_points(records, report.epoch_end, has_ended, len(self.ranks) - 1)
        second = _whole(self._launch("Run 2, unbroken", "second"), "On a second start, ")
        runs = Runs(first, second)
        if found := _causes.first_difference(first, second):
            return _with(report, "nondeterministic", found, _causes.of_nondeterminism(runs, found))
        is_resized = len(set(self.ranks)) > 1
        found = self._kill_and_resume(3, runs, report, resize=is_resized)
        if is_resized and found and report.kills:
            # Only a run on the same ranks tells whether their number is the cause.
            again = Runs(first, second)
            steady = replace(report)
            if not (on_same := self._kill_and_resume(4, again, steady, resize=False)):
                return _with(report, "differs", found, _rank_causes.of_resize(runs, found))
            runs = again
            report = steady
            found = on_same
        elif (
            is_resized and not found
        ):  # the script's other variables differ by rank, and show nothing
            report.notes = [*_causes.notes_on_start(runs)]
            return report
        if found and not report.kills:  # nothing was resumed yet
            runs.second = runs.resumed
            return _with(report, "nondeterministic", found, _causes.of_nondeterminism(runs, found))
        if found:
            return _with(report, "differs", found, _causes.of_divergence(runs, found))
        if lost := _causes.lost_outside(runs):
            return _with(report, "differs", *lost)
        report.notes = [*_causes.notes_on_start(runs), *_causes.notes_on_resume(runs)]
        return report

    def _kill_and_resume(
        self, number: int, runs: Runs, report: Report, *, resize: bool
    ) -> Difference | None:
        """Take the run through its restarts, until it first differs from the unbroken one."""
        report.kills = []
        report.ranks = []
        for start, (begin, end) in enumerate(pairwise([None, *self.kills, None])):
            stage = f"Run {number}, " + (
                f"resumed after step {begin}" if begin else "from the start"
            )
            stage += f", to be killed after step {end}" if end else ", to the end"
            turn = start % len(self.ranks) if resize else 0
            outcome = self._launch(stage, f"killed-{number}", begin=begin, kill=end, turn=turn)
            report.kills += [begin] if begin else []
            report.ranks += self.ranks[turn : turn + 1]
            runs.add(outcome.ranks, begin)
            expected = {0: runs.first[0]} if resize else runs.first
            if found := _causes.first_difference(expected, runs.resumed, partial=True):
                return found
            _whole(outcome, f"Resumed after step {begin}, " if begin else "On a third start, ")
        return None

    def _launch(
        self,
        stage: str,
        run: str,
        *,
        steps: int | None = None,
        begin: int | None = None,
        kill: int | None = None,
        turn: int = 0,
    ) -> Outcome:
        """Start the script. It resumes at `begin`, and saves if it is to stop early, at `kill`."""
        self.launches += 1
        log = self.scratch / f"log-{self.launches}"
        plan: Plan = {
            "checkpoints": str(self.scratch / run),
            "records": str(self.scratch / f"records-{self.launches}"),
            "steps": steps,
            "resumes_at": begin,
            "stop_at": kill or self.stop,
            "saves": kill is not None,
            "watched": self.kills,
            "whole_tensors": len(set(self.ranks)) > 1,
            "log": str(log) if _log.isEnabledFor(logging.INFO) else None,
            "command": os.getpid(),
        }

        def on_step(step: int) -> None:
            self.progress(stage, step, max(step, self.stop or steps or 0))

        on_step(0)
        command = self.command
        if self.ranks:
            torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"
            command = [*torchrun, f"--nproc-per-node={self.ranks[turn]}", *command]
        _log.info("starting %s", shlex.join(command))
        outcome = launch(command, self.environment, plan, self.timeout, on_step)
        for line in log.read_text("utf-8").splitlines() if log.exists() else ():
            _log.info("%s", line)
        return outcome


def _whole(outcome: Outcome, when: str) -> Trace:
    if outcome.failure is not None:
        raise CheckpointError(when + outcome.failure)
    return _causes.compared(outcome.ranks)


def _with(
    report: Report, verdict: Literal["differs", "nondeterministic"], found: Difference, cause: str
) -> Report:
    is_shown = not any(value.startswith("#") for value in found.values)
    place = replace(report, step=found.step, entry=found.entry, rank=found.rank)
    return replace(
        place, verdict=verdict, cause=cause, values=[*found.values] if is_shown else None
    )


def _kill_points(
    records: list[Record], epoch_end: int | None, has_ended: bool, fewest: int
) -> list[int]:
    """Choose an early step, an epoch's last, and a late one, within an accumulation if any is."""
    candidates = records if has_ended and len(records) == 1 else records[:-1]

    def near(position: int, after: int) -> list[int]:
        later = [(n, r) for n, r in enumerate(candidates, 1) if r["step"] > after]
        later = [(n, r) for n, r in later if abs(n - position) <= 4] or later
        # After a multiple of 2, 4 or 5 steps, a counter that restarts may still be in phase.
        ranked = [
            (not r["accumulating"], n == 1, n % 2 == 0, n % 5 == 0, abs(n - position), r["step"])
            for n, r in later
        ]
        return [min(ranked)[-1]] if ranked else []

    points = near(3, 0) + ([epoch_end] if epoch_end else [])
    points += near(2 * len(records) // 3, max(points))
    spare = [record["step"] for record in candidates if record["step"] not in points]
    missing = max(0, fewest - len(set(points)))
    if missing > len(spare):
        raise ArgumentError(
            f"{len(records)} steps are too few to try {fewest + 1} numbers of ranks. Raise "
            "--steps, or give --ranks fewer."
        )
    return sorted({*points, *(spare[n * len(spare) // missing] for n in range(missing))})
