"""The side of `netwright check` that runs inside the user's script.

It sends the run to a scratch directory, records a fingerprint of the state at every step, and
halts the script where the command's plan says.
"""

import logging
import os
import sys
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import ClassVar, NoReturn

import msgspec
import psutil
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from netwright._state._internal import RunState, tree
from netwright.check import _audit, _fingerprints
from netwright.check._records import (
    ABSENT,
    GLOBAL_RNG,
    PLAN,
    Event,
    Fingerprints,
    Plan,
    Record,
    differing,
)
from netwright.checkpoint._internal import Omissions, is_script
from netwright.parallel._internal import Group

# Without --steps: a few steps, more while they are cheap, and more still to pass an epoch's end.
_FEWEST_STEPS = 20
_MOST_STEPS = 200
_STEPS_AFTER_EPOCH = 6
_SECONDS = 2
_SECONDS_FOR_EPOCH = 8


class Probe:
    """Watches one run of the script. Of several, the first to take a step is checked."""

    _attached: ClassVar[int] = 0
    _checked: ClassVar["Probe | None"] = None

    def __init__(self, directory: object) -> None:
        self._plan = plan = msgspec.json.decode(os.environ[PLAN], type=Plan)
        _audit.watch(os.path.dirname(plan.records))  # in case Python ignored its environment
        self._real_directory = str(directory)
        self.directory = os.path.join(plan.checkpoints, str(Probe._attached))
        if plan.log is not None and not Probe._attached:
            logger = logging.getLogger("netwright")
            logger.setLevel(logging.INFO)
            logger.addHandler(logging.FileHandler(plan.log, encoding="utf-8"))
        Probe._attached += 1

    def start(
        self,
        state: RunState,
        group: Group,
        steps: int,
        others: Mapping[str, object] | None = None,
        *,
        skip: Collection[str] = (),
    ) -> None:
        """Note the restored or fresh state. `others` are searched like the script's variables."""
        self._state = state
        self._group = group
        self._others = others
        self._skip = skip
        self._first = steps
        self._updated = self._has_saved = self._is_due = False
        self._skipped: tuple[str, str] | None = None
        self._omissions = Omissions(state)
        self._omissions.at_entry()
        self._epoch: int | None = None
        self._epoch_ended: int | None = None
        self._epoch_name: str | None = None
        self._between: Fingerprints = {}
        self._loaders = {
            tree.dotted(*path): part
            for path, part in state.inventory().by_path.items()
            if isinstance(part, DataLoader) and hasattr(part, "_before_batch")
        }
        for name, loader in self._loaders.items():
            loader._before_batch = partial(self._before_batch, name, loader)
        self._opening = self._record("start", steps, None)
        register_optimizer_step_post_hook(lambda *_: setattr(self, "_updated", True))
        self._file = Path(self._plan.records, f"{group.rank}-of-{group.size}.jsonl")
        self._file.touch()

    def step(self, steps: int, save: Callable[[], None], epoch: int | None = None) -> None:
        """Record a step. If the plan ends here, `save` if it says so, and never return."""
        if not self._claim():
            return
        self._omissions.step()
        self._omissions.look_again()
        record = self._record("step", steps, epoch)
        self._write(record)
        if self._epoch not in (None, record.epoch) and self._epoch_ended is None:
            self._epoch_ended = steps
        self._updated = self._has_saved = False
        self._epoch = record.epoch
        if self._group.any(self._is_far_enough(steps))[0]:
            if self._plan.saves:
                save()
            if self._is_due or not self._plan.awaits_save:
                self._halt()
            self._is_due = True

    def saved(self) -> None:
        self._has_saved = True
        if self._is_due:
            self._halt()

    def skipped(self, what: str, cause: str) -> None:
        self._skipped = self._skipped or (what.replace("`", ""), cause)

    def finish(self, steps: int) -> None:
        """Record the end of the run, and halt before the script ships anything."""
        if Probe._checked is self or (steps == self._plan.resumes_at and self._claim()):
            self._write(self._record("end", steps, None))
            self._halt()

    def _claim(self) -> bool:
        if Probe._checked is None:
            Probe._checked = self
            self._began = time.monotonic()
            self._write(self._opening)
        return Probe._checked is self

    def _is_far_enough(self, steps: int) -> bool:
        if self._plan.stop_at is not None:
            return steps >= self._plan.stop_at
        taken = steps - self._first
        seconds = time.monotonic() - self._began
        if self._plan.steps is not None:
            return taken >= self._plan.steps
        has_passed = self._epoch_ended and steps >= self._epoch_ended + _STEPS_AFTER_EPOCH
        limit = _SECONDS if has_passed or self._epoch is None else _SECONDS_FOR_EPOCH
        return taken >= _MOST_STEPS or (taken >= _FEWEST_STEPS and seconds > limit)

    def _record(self, event: Event, steps: int, epoch: int | None) -> Record:
        is_whole = self._plan.whole_tensors
        state = _fingerprints.of_state(self._state, self._skip, whole=is_whole)
        if event == "step" and epoch is None:
            self._epoch_name = self._epoch_name or _name_of_epoch(state)
            epoch = int(text) if (text := state.get(self._epoch_name, "")).isdigit() else None
        if is_whole:  # a loader may keep its position by rank, and its effect shows in the weights
            own = tuple(f"{name}." for name in self._loaders)
            state = {name: value for name, value in state.items() if not name.startswith(own)}
        tensors = self._state.inventory().tensors.values()
        record = Record(
            event=event,
            step=steps,
            epoch=epoch,
            accumulating=not self._updated,
            directory=self._real_directory,
            state=state,
            rng=_fingerprints.of_rng(),
            outside=_fingerprints.of_variables(self._state, self._others or {}),
            omission=self._omissions.found,
            follows_save=self._has_saved,
            skipped=self._skipped,
            threads=torch.get_num_threads(),
            is_sharded=any(hasattr(tensor, "device_mesh") for tensor in tensors),
            between=self._between,
            in_trainer=self._others is not None,
            has_micro_batches=any(getattr(x, "micro_batches", 0) for x in self._loaders.values()),
            sources=_sources() if event == "start" else [],
        )
        self._watched = record if steps in self._plan.watched else None
        self._between = {}
        return record

    def _before_batch(self, name: str, loader: object) -> None:
        """Note what has changed since the last step, or since the restore, outside any step."""
        is_validation = getattr(loader, "batch_index", -1) < 0
        if self._watched is None or is_validation or self._plan.whole_tensors:
            return
        last = self._watched
        self._watched = None
        for prefix, before, now in (
            ("", last.state, _fingerprints.of_state(self._state, self._skip)),
            (GLOBAL_RNG, last.rng, _fingerprints.of_rng()),
        ):
            changed = (key for key in differing(before, now) if not key.startswith(f"{name}."))
            self._between |= {prefix + key: now.get(key, ABSENT) for key in changed}

    def _write(self, record: Record | None) -> None:
        with self._file.open("ab") as lines:
            lines.write(msgspec.json.encode(record) + b"\n")

    def _halt(self) -> NoReturn:
        """Wait for the command's SIGKILL. Exiting would let the script, or torchrun, clean up."""
        self._write(None)
        while psutil.pid_exists(self._plan.command):
            time.sleep(0.2)
        os._exit(1)


def _sources() -> list[str]:
    """Return the files of the script's own modules."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    return [file for file in files if file and os.path.isfile(file) and is_script(file)]


def _name_of_epoch(state: Fingerprints) -> str:
    """Find the count of epochs. Of several loaders, the one for training is amid an epoch."""
    owners = [name.removesuffix(".epoch") for name in state if name.endswith(".epoch")]
    owners.sort(key=lambda owner: state.get(f"{owner}.position", "0") == "0")
    return f"{owners[0]}.epoch" if owners else ""
