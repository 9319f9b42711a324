"""Find out whether a user's unchanged script resumes bit for bit, by killing and resuming it.

The script runs twice unbroken, and then once as a chain of restarts. Every entry of its state is
compared at every step. Its checkpoints go to a scratch directory.
"""

import logging
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, pairwise, repeat
from pathlib import Path
from typing import Literal

from netwright.check import _audit, _causes, _rank_causes
from netwright.check._comparison import Difference, Runs, first_difference
from netwright.check._journal import journal
from netwright.check._launch import Launcher, Outcome
from netwright.check._records import Plan, Record
from netwright.check._seccomp import watched_thread
from netwright.errors import ArgumentError

Verdict = Literal["exact", "differs", "nondeterministic"]
Progress = Callable[[str, int, int], None]

_LAUNCHER = re.compile(r"\b(torchrun|torch\.distributed\.\w+|accelerate launch)( |$)")
_log = logging.getLogger("netwright")


@dataclass
class Report:
    """The verdict, the first difference if there is one, and how far the check looked."""

    verdict: Verdict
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

    def fail(self, verdict: Verdict, found: Difference, cause: str) -> None:
        self.verdict = verdict
        self.step = found.step
        self.entry = found.entry
        self.rank = found.rank
        self.cause = cause
        if not any(value.startswith("#") for value in found.values):
            self.values = [*found.values]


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
    with journal() as scratch, watched_thread(scratch) as thread:
        launcher = Launcher(thread, _audit.environment(scratch), timeout)
        return _Check(command, ranks, scratch, launcher, progress, steps).run()


@dataclass
class _Check:
    command: Sequence[str]
    ranks: Sequence[int]
    scratch: Path
    launcher: Launcher
    progress: Progress
    steps: int | None
    stop: int | None = None  # the last step, once the first run has found it
    kills: list[int] = field(default_factory=list)
    own_save: int | None = None  # the first step after which the script calls `save()`

    def run(self) -> Report:
        first = self._launch(1, "unbroken").whole()
        records = [record for record in first[0] if record.event == "step"]
        has_ended = first[0][-1].event == "end"
        ends = (a.step for a, b in pairwise(records) if a.epoch != b.epoch)
        report = Report("exact", steps=len(records), finished=has_ended, epoch_end=next(ends, None))
        self.stop = records[-1].step + has_ended  # one that goes on is to be seen doing so
        self.kills = _kill_points(records, report.epoch_end, has_ended, len(self.ranks) - 1)
        self.own_save = next((a.step for a, b in pairwise(records) if b.follows_save), None)
        self.kills = sorted({*self.kills, *filter(None, [self.own_save])})
        second = self._launch(2, "unbroken").whole("On a second start, ")
        runs = Runs(first, second)
        if found := first_difference(first, second):
            report.fail("nondeterministic", found, _causes.of_nondeterminism(runs, found))
            return report
        found = self._kill_and_resume(3, runs, cycle(range(len(self.ranks) or 1)))
        if found and runs.is_resized:  # only a run on the same ranks tells if that is the cause
            steady = Runs(first, second)
            if on_same_ranks := self._kill_and_resume(4, steady, repeat(0)):
                runs = steady
                found = on_same_ranks
        report.kills = [*runs.restarts]
        report.ranks = runs.ranks
        if found and not runs.restarts:  # nothing was resumed yet
            cause = _causes.of_nondeterminism(Runs(first, runs.resumed), found)
            report.fail("nondeterministic", found, cause)
        elif found:
            explain = _rank_causes.of_resize if runs.is_resized else _causes.of_divergence
            report.fail("differs", found, explain(runs, found))
        elif lost := _causes.lost_outside(runs) or _causes.skipped(runs):
            report.fail("differs", *lost)
        else:
            report.notes = [*_causes.notes(runs)]
        return report

    def _kill_and_resume(self, number: int, runs: Runs, turns: Iterator[int]) -> Difference | None:
        """Take the run through its restarts, until it first differs from the unbroken one."""
        for begin, end in pairwise([None, *self.kills, None]):
            stage = f"resumed after step {begin}" if begin else "from the start"
            stage += f", to be killed after step {end}" if end else ", to the end"
            turn = next(turns)
            outcome = self._launch(number, stage, turn, begin, end)
            runs.ranks += self.ranks[turn : turn + 1]
            runs.add(outcome.ranks, begin)
            # Once the number of ranks has changed, only rank 0 has taken every step.
            expected = {0: runs.first[0]} if runs.is_resized else runs.first
            if found := first_difference(expected, runs.resumed, partial=True):
                return found
            outcome.whole(f"Resumed after step {begin}, " if begin else "On a third start, ")
        return None

    def _launch(
        self,
        run: int,
        stage: str,
        turn: int = 0,
        begin: int | None = None,
        kill: int | None = None,
    ) -> Outcome:
        """Start the script. It resumes at `begin`, and saves if it is to stop early, at `kill`."""
        log = self.scratch / f"log-{run}-{begin}"
        plan = Plan(
            checkpoints=str(self.scratch / f"run-{run}"),
            records=str(self.scratch / f"records-{run}-{begin}"),
            steps=self.steps,
            resumes_at=begin,
            stop_at=kill or self.stop,
            saves=kill is not None,
            awaits_save=kill is not None and kill == self.own_save,
            watched=self.kills,
            whole_tensors=len(set(self.ranks)) > 1,
            log=str(log) if _log.isEnabledFor(logging.INFO) else None,
            command=os.getpid(),
        )

        def on_step(step: int) -> None:
            self.progress(f"Run {run}, {stage}", step, max(step, self.stop or self.steps or 0))

        on_step(0)
        command = self.command
        if self.ranks:
            torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"
            command = [*torchrun, f"--nproc-per-node={self.ranks[turn]}", *command]
        _log.info("starting %s", shlex.join(command))
        outcome = self.launcher.run(command, plan, on_step)
        for line in log.read_text("utf-8").splitlines() if log.exists() else ():
            _log.info("%s", line)
        return outcome


def _kill_points(
    records: list[Record], epoch_end: int | None, has_ended: bool, fewest: int
) -> list[int]:
    """Choose an early step, an epoch's last, and a late one, within an accumulation if any is."""
    candidates = records if has_ended and len(records) == 1 else records[:-1]

    def near(position: int, after: int) -> list[int]:
        later = [(n, r) for n, r in enumerate(candidates, 1) if r.step > after]
        later = [(n, r) for n, r in later if abs(n - position) <= 4] or later
        # After a multiple of 2, 4 or 5 steps, a counter that restarts may still be in phase.
        ranked = [
            (not r.accumulating, n == 1, n % 2 == 0, n % 5 == 0, abs(n - position), r.step)
            for n, r in later
        ]
        return [min(ranked)[-1]] if ranked else []

    points = near(3, 0) + ([epoch_end] if epoch_end else [])
    points += near(2 * len(records) // 3, max(points))
    spare = [record.step for record in candidates if record.step not in points]
    missing = max(0, fewest - len(set(points)))
    if missing > len(spare):
        raise ArgumentError(
            f"{len(records)} steps are too few to try {fewest + 1} numbers of ranks. Raise "
            "--steps, or give --ranks fewer."
        )
    return sorted({*points, *(spare[n * len(spare) // missing] for n in range(missing))})
