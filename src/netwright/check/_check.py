"""Find out whether a user's unchanged script resumes bit for bit, by killing and resuming it.

The script runs twice unbroken, and then once as a chain of restarts. Every entry of its state is
compared at every step. Its checkpoints go to a scratch directory.
"""

import logging
import os
import shlex
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Literal

from netwright.check import _causes
from netwright.check._causes import Difference, Runs, Trace
from netwright.check._launch import Outcome, launch
from netwright.check._records import Plan, Record
from netwright.errors import CheckpointError

Progress = Callable[[str, int, int], None]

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
    epoch_end: int | None = None
    notes: list[str] = field(default_factory=list)


def check(command: Sequence[str], steps: int | None, timeout: float, progress: Progress) -> Report:
    """Check `steps` steps, or as many as are cheap. A script that fails raises CheckpointError."""
    with tempfile.TemporaryDirectory(prefix="netwright-check-") as scratch:
        return _Check(command, scratch, timeout, progress).run(steps)


class _Check:
    def __init__(self, command: Sequence[str], scratch: str, timeout: float, progress: Progress):
        self._command, self._scratch = command, scratch
        self._timeout, self._progress = timeout, progress
        self._launches = 0
        self._kills: list[int] = []

    def _launch(
        self,
        stage: str,
        run: str,
        stop: int | None,
        *,
        steps: int | None = None,
        begin: int | None = None,
        kill: int | None = None,
    ) -> Outcome:
        """Start the script. It resumes at `begin`, and saves if it is to stop early, at `kill`."""
        self._launches += 1
        log = Path(self._scratch, f"log-{self._launches}")
        plan: Plan = {
            "checkpoints": os.path.join(self._scratch, run),
            "records": os.path.join(self._scratch, f"records-{self._launches}"),
            "steps": steps,
            "resumes_at": begin,
            "stop_at": kill or stop,
            "saves": kill is not None,
            "watched": self._kills,
            "log": str(log) if _log.isEnabledFor(logging.INFO) else None,
            "command": os.getpid(),
        }

        def on_step(step: int) -> None:
            self._progress(stage, step, max(step, stop or steps or 0))

        on_step(0)
        _log.info("starting %s", shlex.join(self._command))
        outcome = launch(self._command, plan, self._timeout, on_step)
        for line in log.read_text("utf-8").splitlines() if log.exists() else ():
            _log.info("%s", line)
        return outcome

    def run(self, steps: int | None) -> Report:
        first = _whole(self._launch("Run 1, unbroken", "first", None, steps=steps), "")
        records = [record for record in first[0] if record["event"] == "step"]
        last, has_ended = records[-1]["step"], first[0][-1]["event"] == "end"
        stop = last + has_ended  # a run that goes on past the end is to be seen doing so
        ends = [a["step"] for a, b in pairwise(records) if a["epoch"] != b["epoch"]]
        epoch_end = ends[0] if ends else None
        report = Report("exact", steps=len(records), finished=has_ended, epoch_end=epoch_end)
        self._kills = _kill_points(records, epoch_end, has_ended)
        second = _whole(self._launch("Run 2, unbroken", "second", stop), "On a second start, ")
        runs = Runs(first, second, resumed={rank: [] for rank in first})
        if (found := _causes.first_difference(first, second)) is not None:
            cause = _causes.of_nondeterminism(runs, found)
            return _with(report, "nondeterministic", found, cause)
        for begin, end in pairwise([None, *self._kills, None]):
            stage = "Run 3, " + (f"resumed after step {begin}" if begin else "from the start")
            stage += f", to be killed after step {end}" if end else ", to the end"
            outcome = self._launch(stage, "killed", stop, begin=begin, kill=end)
            report.kills += [begin] if begin else []
            runs.add(outcome.ranks, begin)
            if (found := _causes.first_difference(first, runs.resumed, partial=True)) is not None:
                if begin is None:  # nothing was resumed yet
                    runs.second = runs.resumed
                    cause = _causes.of_nondeterminism(runs, found)
                    return _with(report, "nondeterministic", found, cause)
                return _with(report, "differs", found, _causes.of_divergence(runs, found))
            _whole(outcome, f"Resumed after step {begin}, " if begin else "On a third start, ")
        if (lost := _causes.lost_outside(runs)) is not None:
            return _with(report, "differs", *lost)
        report.notes = _causes.notes(runs)
        return report


def _whole(outcome: Outcome, when: str) -> Trace:
    if outcome.failure is not None:
        raise CheckpointError(when + outcome.failure)
    return _causes.compared(outcome.ranks)


def _with(
    report: Report, verdict: Literal["differs", "nondeterministic"], found: Difference, cause: str
) -> Report:
    report.verdict, report.cause = verdict, cause
    report.step, report.entry, report.rank = found.step, found.entry, found.rank
    if not any(value.startswith("#") for value in found.values):
        report.values = list(found.values)
    return report


def _kill_points(records: list[Record], epoch_end: int | None, has_ended: bool) -> list[int]:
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
    return sorted({*points, *near(2 * len(records) // 3, max(points))})
