"""Adopt a run that Transformers' own Trainer has saved. Transformers itself is not imported."""

import re
from pathlib import Path

from netwright._io.kinds import TRAINER_INDEX
from netwright.archive import save
from netwright.archive._internal import read_pickle
from netwright.errors import CheckpointError

_FOLDER = re.compile(r"checkpoint-([0-9]+)")
_PROGRESS = "trainer_state.json"  # which the stock code writes last
_NOT_HELD = [
    "the exact place in the data: the epoch goes on at the same batch, but in nw.DataLoader's "
    "order, so this one epoch may repeat or miss samples",
    "the RNG state of the loader's workers, so random number generators start from the seed",
    "the sum of the losses since the last log line",
    "what callbacks keep outside ExportableState, and any second model that was changed",
]


def adopt(run: str) -> tuple[str, list[str]] | None:
    """Add an archive to the newest checkpoint. Return its path, and what the pickles lacked.

    `run` is an `output_dir`, or one checkpoint in it.
    """
    folders = [Path(run)] if Path(run, _PROGRESS).exists() and step_of(run) >= 0 else _whole(run)
    if not folders:
        return None
    folder = max(folders, key=step_of)
    if (folder / TRAINER_INDEX).exists():
        raise CheckpointError(
            f"{folder} has a {TRAINER_INDEX} already, so there is nothing to adopt. Continue the "
            "run with resume_from_checkpoint=True."
        )
    files = {name: folder / f"{name}.pt" for name in ("optimizer", "scheduler", "scaler")}
    states = {name: read_pickle(str(file)) for name, file in files.items() if file.exists()}
    if not states.keys() >= {"optimizer", "scheduler"}:
        raise CheckpointError(
            f"{folder} has no optimizer.pt and scheduler.pt, as after save_only_model, DeepSpeed "
            "or FSDP. Load its weights with from_pretrained, and start a new run in another folder."
        )
    states["accelerator"] = {"step": 0, "scaler": states.pop("scaler", None)}
    save({"version": 3, "adopted": True, **states}, folder / TRAINER_INDEX)
    adapter = ["what changed outside the adapter, such as batch norm's statistics"]
    has_adapter = any(folder.rglob("adapter_config.json"))
    return str(folder / TRAINER_INDEX), _NOT_HELD + adapter * has_adapter


def step_of(folder: str | Path) -> int:
    """Return the step in a checkpoint's name, or -1."""
    match = _FOLDER.fullmatch(Path(folder).name)
    return int(match[1]) if match else -1


def holds_only_weights(run: str) -> bool:
    """Recognise the folders of `save_only_model` that have no archive, and count as no run's."""
    for folder in _whole(run):
        arguments = folder / "training_args.json"
        if not arguments.exists() or b'"save_only_model": true' in arguments.read_bytes():
            return True
    return False


def _whole(run: str) -> list[Path]:
    folders = (file.parent for file in Path(run).glob(f"checkpoint-*/{_PROGRESS}"))
    return [folder for folder in folders if step_of(folder) >= 0]
