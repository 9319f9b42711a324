"""Read the --samples, --labels and --shape options."""

import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import typer

from netwright._io.files import read_head
from netwright._io.kinds import kind_of_head
from netwright.errors import ArgumentError, FileError

_UNREADABLE = ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error


def read_batch(path: Path) -> dict[str, np.ndarray]:
    remedy = "Write it with numpy.savez(path, name=array, ...), one array of numbers an input."
    if kind_of_head(read_head(path), ".npz") != "npz":
        raise FileError(f"{path} is not an .npz file. {remedy}")
    try:
        with np.load(path, allow_pickle=False) as file:
            return {name: np.asarray(file[name]) for name in file.files}
    except _UNREADABLE as error:
        raise FileError(f"{path} cannot be read: {error}. {remedy}") from None


def read_texts(path: Path) -> list[str]:
    """Return the lines that are not empty."""
    has_mark = read_head(path).startswith((b"\xff\xfe", b"\xfe\xff"))
    try:
        text = path.read_text("utf-16" if has_mark else "utf-8-sig")
    except UnicodeError:
        raise FileError(f"{path} is not UTF-8 text. Save it as that, one text a line.") from None
    return [line for line in text.split("\n") if line.strip()]


def take_labels(options: Sequence[str], batches: list[dict[str, np.ndarray]]) -> list[np.ndarray]:
    """Return each batch's labels: from files, or taken out of the batch by their name."""
    if len(options) == 1 and all(options[0] in batch for batch in batches):
        return [batch.pop(options[0]) for batch in batches]
    labels = [_read_labels(Path(option)) for option in options]
    rows = [len(np.atleast_1d(next(iter(batch.values()), []))) for batch in batches]
    if len(labels) == 1 < len(batches) and labels[0].shape[:1] == (sum(rows),):
        return np.split(labels[0], np.cumsum(rows)[:-1])
    return labels


def _read_labels(path: Path) -> np.ndarray:
    remedy = "Give .npy files of class numbers, or the name of an array in each --samples file."
    if not path.exists():
        raise ArgumentError(f"--labels has {str(path)!r}, which is no file. {remedy}")
    if path.suffix.lower() == ".npz":
        if len(arrays := read_batch(path)) != 1:
            raise FileError(f"{path} has {len(arrays)} arrays, and labels are one. {remedy}")
        return arrays.popitem()[1]
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except _UNREADABLE as error:
        raise FileError(f"{path} cannot be read: {error}. {remedy}") from None


def read_shapes(options: Sequence[str]) -> dict[str, list[int]]:
    shapes = {}
    for option in options:
        if not (match := re.fullmatch(r"(.+)=((?:\d{1,9}(?:[,x] ?\d{1,9})*)?)", option)):
            raise typer.BadParameter(
                f"{option!r} is not NAME=SIZES, as in data=1,3,224,224.", param_hint="--shape"
            )
        shapes[match[1]] = [int(size) for size in re.findall(r"\d+", match[2])]
    return shapes
