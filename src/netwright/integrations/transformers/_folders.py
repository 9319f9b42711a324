"""Which of a Trainer's checkpoint folders a run continues from, and which it keeps."""

import itertools
import os
from functools import partial
from pathlib import Path
from typing import Any

from netwright._io.kinds import TRAINER_INDEX
from netwright.checkpoint._internal import Lifecycle
from netwright.errors import CheckpointError
from netwright.integrations._stock_trainer import holds_only_weights, step_of
from netwright.integrations.transformers._stored import Stored
from netwright.store._internal import Directory, Retention

_RESUME = "To continue it, pass resume_from_checkpoint=True"


def find(life: Lifecycle, given: str | bool | None) -> Stored | None:
    """Return the checkpoint that `resume_from_checkpoint` stands for."""
    if not given:
        life.refuse_earlier_run(_RESUME)
    stored = _find(life, given) if given else None
    place = life.directory.place
    if stored is None and life.saves and life.group.first(partial(holds_only_weights, place)):
        raise _of_weights(place)
    if stored is not None and stored.facts.get("weights_only"):
        raise _of_weights(stored.folder)
    return stored


def _find(life: Lifecycle, given: str | bool) -> Stored | None:
    _refuse_missing_copies(life)
    directory = life.directory
    read = partial(Stored.read, rank=life.group.rank)
    newest = life.group.first(lambda: max(map(step_of, directory.names()), default=-1))
    folder = "" if given is True else os.path.abspath(str(given))
    is_own = directory.is_at(os.path.dirname(folder)) and step_of(folder) >= 0
    if not folder or (is_own and step_of(folder) >= newest >= 0):
        stored = life.find(read)
        stock = life.group.first(directory.foreign)
        if stored is not None and stock and step_of(stock[0]) > step_of(stored.folder):
            raise _of_stock(directory.path(stock[0]))
        return stored
    if not is_own:  # a run that has forked from it already goes on from its own
        own = life.find(read) if newest >= 0 else None
        about: dict[str, Any] = {**own.saved.about} if own else {}
        if about.get("origin", {}).get("path") == folder:
            return own
        life.refuse_earlier_run(_RESUME)
    if not life.group.first(Path(folder, TRAINER_INDEX).exists):
        raise _of_stock(folder)
    return life.find(read, folder)


def _refuse_missing_copies(life: Lifecycle) -> None:
    seen = life.group.each(lambda: any(Path(life.directory.place).glob("checkpoint-*")))
    if any(seen) and not all(seen):
        raise CheckpointError(
            f"{life.directory.place} has checkpoints, but not where rank {seen.index(False)} runs. "
            "Copy it to every node, and share it among them or set save_on_each_node=True."
        )


def _of_stock(folder: str) -> CheckpointError:
    if not Path(folder, "scheduler.pt").exists():
        return CheckpointError(
            f"{folder} has no {TRAINER_INDEX}: it is unfinished, or no checkpoint of a run. Pass "
            "resume_from_checkpoint=True for the newest whole one."
        )
    return CheckpointError(
        f"{folder} is from the stock Trainer. To continue it, run once: netwright adopt {folder}"
    )


def _of_weights(place: str) -> CheckpointError:
    return CheckpointError(
        f"{place} holds an earlier run with save_only_model, which cannot be continued. Load its "
        "weights with from_pretrained, and choose another output_dir."
    )


def set_aside_later(directory: Directory, step: int) -> None:
    """Rename the checkpoints after a step, which are not this run's, so that it replaces none."""
    for name in [*directory.names(), *directory.foreign()]:
        if step_of(name) > step:
            names = (directory.path(f"superseded-{n}-{name}") for n in itertools.count(1))
            os.rename(directory.path(name), next(n for n in names if not os.path.exists(n)))


def retention(asked: list[str], limit: int | None, best: str | None) -> Retention:
    """Keep the newest checkpoint, and up to `limit` of those that the script `asked` for.

    As in the stock code, the best counts towards the limit. `asked` goes from the newest.
    """
    protected = asked[:1] + [name for name in asked[1:] if best and name == Path(best).name]
    others = [name for name in asked if name not in protected]
    room = max(0, limit - len(protected)) if limit and limit > 0 else None
    return Retention(keep=1, spared={*protected, *others[:room]})
