"""The one way to tell what a path holds.

A file's first bytes decide. Its suffix counts only where they say nothing, so that a damaged
file still reaches the reader that can explain the damage.
"""

import os
import re
import zipfile
from pathlib import Path
from typing import Literal

from netwright._io.files import StrPath, read_head

Kind = Literal["archive", "run", "pickle", "npz", "onnx", "caffe2", "folder", "unknown"]

DESCRIPTIONS: dict[Kind, str] = {
    "archive": "an archive",
    "run": "a run's directory",
    "pickle": "a PyTorch pickle",
    "npz": "a NumPy .npz file",
    "onnx": "an ONNX model",
    "caffe2": "a Caffe2 net",
    "folder": "a folder with no checkpoint and no Caffe2 predict_net.pb in it",
    "unknown": "not an archive, a PyTorch file, an ONNX model or a Caffe2 net",
}
ARCHIVE_SUFFIX = ".safetensors"
INDEX = "index.safetensors"  # of a sharded checkpoint, which is a folder
TRAINER_INDEX = "resume.safetensors"  # of a Trainer's checkpoint-N
LOCK = ".lock"  # of a run's directory
LEASES = ".leases"  # which stands in for it where locks do not work

_STEP = re.compile(r"step-([0-9]{9,30})\.safetensors")
_IN_A_RUN = re.compile(
    rf"\.lock|\.leases|{_STEP.pattern}|checkpoint-\d+|.+\.ckpt|lightning_logs|version_\d+|checkpoints"
)
_KIND_OF_SUFFIX: dict[str, Kind] = {
    ARCHIVE_SUFFIX: "archive",
    ".onnx": "onnx",
    ".pb": "caffe2",
    ".pbtxt": "caffe2",
    ".prototxt": "caffe2",
}


def kind_of(path: StrPath) -> Kind:
    """Tell what a local path holds. One that is missing, empty or unreadable is a `FileError`."""
    path = Path(path)
    if not os.path.isdir(path):
        suffix = path.suffix.lower()
        return kind_of_head(read_head(path), suffix) or _KIND_OF_SUFFIX.get(suffix, "unknown")
    names = os.listdir(path) if os.access(path, os.R_OK) else []
    if any(name.lower().startswith("predict_net.p") for name in names):
        return "caffe2"
    if any(map(_IN_A_RUN.fullmatch, names)):
        return "run"
    is_checkpoint = INDEX in names or TRAINER_INDEX in names or is_checkpoint_name(path.name)
    return "archive" if is_checkpoint else "folder"


def is_checkpoint_name(name: str) -> bool:
    """Say whether a folder is named as one checkpoint is, by us or by the Trainer."""
    return name.lower().endswith(ARCHIVE_SUFFIX) or bool(re.fullmatch(r"checkpoint-\d+", name))


def models_in(folder: StrPath) -> list[Path]:
    """Return the ONNX models of a folder that `export` wrote, relative to it."""
    files = (file for place in (".", "onnx") for file in Path(folder, place).glob("[!.]*"))
    return sorted(file.relative_to(folder) for file in files if file.suffix.lower() == ".onnx")


def kind_of_head(head: bytes, suffix: str = "") -> Kind | None:
    """Tell a file's kind from its first nine bytes, or return None if they are no signature."""
    if head[4:9] == b"\0\0\0\0{":
        return "archive"
    if head.startswith(b"PK\x03\x04"):
        return "npz" if suffix == ".npz" else "pickle"
    if head.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return "pickle"
    # ONNX opens with its IR version, and a NetDef has no number in its first field.
    return "onnx" if head.startswith(b"\x08") and suffix != ARCHIVE_SUFFIX else None


def is_torchscript(path: StrPath) -> bool:
    """Tell a "pickle" of `torch.jit.save`, which holds a program, from one of `torch.save`."""
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.partition("/")[2] == "constants.pkl" for name in archive.namelist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return False


def step_name(step: int) -> str:
    """Return the name of a step's checkpoint in a run's directory."""
    return f"step-{step:09d}{ARCHIVE_SUFFIX}"


def step_of(name: str) -> int | None:
    """Undo `step_name`, or return None for any other name."""
    return int(match[1]) if (match := _STEP.fullmatch(name)) else None
