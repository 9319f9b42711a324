"""Read the --samples and --shape options."""

import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import typer

from netwright._io.files import read_head
from netwright.errors import FileError


def read_batch(path: Path) -> dict[str, np.ndarray]:
    remedy = "Write it with numpy.savez(path, name=array, ...), one array of numbers an input."
    if not read_head(path).startswith(b"PK"):
        raise FileError(f"{path} is not an .npz file. {remedy}")
    try:
        with np.load(path, allow_pickle=False) as file:
            return {name: np.asarray(file[name]) for name in file.files}
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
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
