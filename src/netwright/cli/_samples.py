"""Read the --samples, --labels and --shape options."""

import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import typer

from netwright._extras import needs_extra
from netwright._io.files import read_head
from netwright._io.kinds import kind_of_head
from netwright.errors import ArgumentError, FileError

_UNREADABLE = ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error
_IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
_SOUNDS = (".wav", ".flac", ".mp3", ".ogg", ".m4a", ".opus")  # but for WAV, to say what to do
_EXTENSIBLE = 0xFFFE
# From bytes to numbers within 1 of 0, by WAV's code for integers (1) or floats (3), and the width.
_DECODERS: dict[tuple[int, int], Callable[[np.ndarray], np.ndarray]] = {
    (1, 1): lambda data: data / 2**7 - 1,
    (1, 2): lambda data: data.view("<i2") / 2**15,
    (1, 3): lambda data: np.pad(data.reshape(-1, 3), [(0, 0), (1, 0)]).view("<i4") / 2**31,
    (1, 4): lambda data: data.view("<i4") / 2**31,
    (3, 4): lambda data: data.view("<f4"),
    (3, 8): lambda data: data.view("<f8"),
}


def read_batch(path: Path) -> dict[str, np.ndarray]:
    remedy = "Write it with numpy.savez(path, name=array, ...), one array of numbers an input."
    if kind_of_head(read_head(path), ".npz") != "npz":
        raise FileError(f"{path} is not an .npz file. {remedy}")
    try:
        with np.load(path, allow_pickle=False) as file:
            return {name: np.asarray(file[name]) for name in file.files}
    except _UNREADABLE as error:
        raise FileError(f"{path} cannot be read: {error}. {remedy}") from None


def read_samples(path: Path) -> list[Any]:
    """Return what a file has for a model with a processor: a batch, a sound, an image or texts."""
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return [read_batch(path)]
    if suffix in _IMAGES:
        return [_read_image(path)]
    return [_read_sound(path)] if suffix in _SOUNDS else _read_texts(path)


def _read_image(path: Path) -> object:
    with needs_extra("reading an image"):
        from PIL import Image, ImageOps
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise FileError(f"{path} cannot be read: {error}. Give a PNG or JPEG file.") from None


def _read_sound(path: Path) -> dict[str, object]:
    """Return a WAV file's channels as one, in the form that Datasets gives a sound."""
    data = path.read_bytes() if read_head(path)[8:12] == b"WAVE" else b""
    chunks = {}
    start = 12
    while start + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data, start)
        chunks[name] = data[start + 8 : start + 8 + size]
        start += 8 + size + size % 2
    try:
        encoding, channels, rate, _, frame, _ = struct.unpack_from("<HHIIHH", chunks[b"fmt "])
        encoding = chunks[b"fmt "][24] if encoding == _EXTENSIBLE else encoding
        width = frame // channels
        frames = np.frombuffer(chunks[b"data"], np.uint8, len(chunks[b"data"]) // frame * frame)
        values = _DECODERS[encoding, width](frames).reshape(-1, channels)
        if len(values) and rate:
            return {"array": values.mean(1, dtype=np.float32), "sampling_rate": rate}
    except (LookupError, ZeroDivisionError, struct.error):
        pass
    raise FileError(
        f"{path} is not a WAV file with integer or float samples. Convert it, as with "
        f"ffmpeg -i {path.name} sound.wav."
    )


def _read_texts(path: Path) -> list[str]:
    """Return the lines that are not empty."""
    has_mark = read_head(path).startswith((b"\xff\xfe", b"\xfe\xff"))
    try:
        text = path.read_text("utf-16" if has_mark else "utf-8-sig")
    except UnicodeError:
        raise FileError(f"{path} is not UTF-8 text. Save it as that, one text a line.") from None
    return [line for line in text.split("\n") if line.strip()]


def take_labels(options: Sequence[str], batches: list[Any]) -> list[np.ndarray]:
    """Return each batch's labels: from files, or taken out of the batch by their name."""
    if len(options) == 1 and all(isinstance(b, dict) and options[0] in b for b in batches):
        return [batch.pop(options[0]) for batch in batches]
    labels = [_read_labels(Path(option)) for option in options]
    rows = list(map(_rows, batches))
    if len(labels) == 1 < len(batches) and labels[0].shape[:1] == (sum(rows),):
        return np.split(labels[0], np.cumsum(rows)[:-1])
    return labels


def _rows(batch: object) -> int:
    if not isinstance(batch, dict) or "sampling_rate" in batch:
        return 1
    return len(np.atleast_1d(next(iter(batch.values()), [])))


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
