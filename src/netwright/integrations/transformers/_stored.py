"""Read the archive in a Trainer's checkpoint folder, of any version."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from netwright._state._internal import Saved
from netwright.archive._internal import Options
from netwright.errors import CheckpointError
from netwright.integrations.transformers._weights import AS_BUILT
from netwright.store._internal import Archive

VERSION = 3
_FACTS = (
    *("version", "adopted", "batch_size", "stopped_by", "is_transient", "weights_only", AS_BUILT),
    *("epoch", "epoch_began", "epoch_cut", "in_epoch"),
)


@dataclass
class Stored:
    """One rank's part of a checkpoint.

    Attributes:
        facts: What the Trainer added to the run's state.
        saved: The state. A tensor that is to stay as the script built it is None.
    """

    folder: str
    facts: dict[str, Any]
    saved: Saved

    @classmethod
    def read(cls, folder: str, rank: int) -> "Stored":
        with Archive(folder, joins=False) as archive:
            facts = {key: archive.load(key) for key in archive.keys() if key in _FACTS}  # noqa: SIM118
            if facts["version"] > VERSION:
                raise CheckpointError(f"{folder} is from a later netwright. Upgrade it.")

            def get(key: str) -> Any:
                value = archive.load(key, Options("cpu"))
                if left_out := facts.get(AS_BUILT, {}).get(key):
                    value.update(dict.fromkeys(left_out))
                return value

            if facts["version"] == 1 or facts.get("adopted"):
                return cls(folder, facts, _from_state_dicts(folder, archive.load(), rank))
            return cls(folder, facts, Saved.read(folder, get, rank))


def read_model(folder: str) -> tuple[Any, dict[str, dict[str, str]]] | None:
    """Return the model's stored tensors and the digests of the rest, if the archive has them."""
    with Archive(folder) as archive:
        if AS_BUILT not in archive.keys():  # noqa: SIM118
            return None
        return archive.load("model", Options("cpu")), archive.load(AS_BUILT)


def _from_state_dicts(folder: str, archive: Mapping[str, Any], rank: int) -> Saved:
    """Read version 1, or what `netwright adopt` took from the stock Trainer."""
    states = {name: archive[name] for name in ("optimizer", "scheduler", "accelerator")}
    progress = json.loads(Path(folder, "trainer_state.json").read_text("utf-8"))
    states["callbacks"] = {
        name: state.get("attributes", {})
        for name, state in (progress.get("stateful_callbacks") or {}).items()
        if isinstance(state, dict)
    }
    if "ranks" not in archive:
        return Saved.of(folder, states, None, 1)
    own = archive["ranks"][rank % len(archive["ranks"])]
    states["loader"] = own["loader"]
    return Saved.of(folder, states, own["generators"], len(archive["ranks"]))
