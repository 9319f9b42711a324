"""Inspect, verify, diff, convert and average for archives. Each takes a run's directory too."""

import pickle
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from netwright._extras import needs_extra
from netwright._io.files import check_writable
from netwright._io.kinds import ARCHIVE_SUFFIX
from netwright._io.outputs import check_outputs
from netwright._io.storage import is_url, join, look_up, names, split, store
from netwright._wording import count_text, matches, plain, size_text
from netwright.archive._internal import Inspector, Options, Snapshot, differences, read_pickle
from netwright.cli import _runs
from netwright.cli._paths import log_read, log_write
from netwright.cli._terminal import show, show_json, show_table, shown
from netwright.errors import ArchiveError, ArgumentError, FileError
from netwright.store import _internal as store_internal
from netwright.store._internal import Archive, Directory, reading, retried

T = TypeVar("T")

_MOST_VALUES = 8  # shown of a list of plain values
_MOST_DIFFERENCES = 20
_DEEPEST = 12


def _with(path: str, use: Callable[[Archive], T]) -> T:
    """Return what `use` gives for an archive. A run stands for its newest whole checkpoint."""

    def read(place: str) -> T:
        with Archive(place) as archive:
            log_read(place, "archive")
            return use(archive)

    return reading(path, read)


def inspect(path: str, *, as_json: bool, find: str | None, plot: Path | None) -> None:
    if find is None and (run := Directory.at(path)):
        _runs.inspect(run, as_json=as_json, plot=plot)
        return
    if plot is not None:
        raise ArgumentError("--plot draws a run's metrics. Give its directory, and no --find.")
    rows, parts = _with(path, lambda own: ([*own.reader.rows(own.reader.root)], own.parts()))
    if find is not None:
        tensors = (
            row | {"label": _dotted(row["path"]), "depth": 0} for row in rows if "shape" in row
        )
        rows = [row for row in tensors if matches(find, row["label"])]
    version = parts[0].links[0].version
    size = sum(part.links[0].file.size for part in parts)
    needs = [link.base.partition("/")[0] for link in parts[0].links if link.base]
    if as_json:
        items = [{k: v for k, v in row.items() if k not in ("depth", "label")} for row in rows]
        about = {"kind": "archive", "version": version, "size": size, "depends_on": needs}
        show_json(about | {"items": items})
        return
    kind = f"archive, version {version}" if version else "plain safetensors file"
    show(f"{shown(path)}: {kind}, {size_text(size)}")
    if needs:
        others = f" and {count_text(len(needs) - 1, 'earlier file')}" if needs[1:] else ""
        show(f"incremental: it needs {plain(needs[0])}{others}")
    show_table(_tree(rows), align="<<<>")


def _tree(rows: Iterable[Mapping[str, Any]]) -> Iterator[tuple[str, ...]]:
    """Yield the cells of each row, but cut long lists and deep nesting short."""
    values = 0  # in a row
    for row in rows:
        if '.__dict__["_metadata"][' in row["path"]:  # torch's version of every submodule
            continue
        in_list = "value" in row and re.fullmatch(r"\[\d+\]|\{.*\}", row["label"])
        values = values + 1 if in_list else 0
        indent = "  " * row["depth"]
        if values == _MOST_VALUES + 1 or row["depth"] == _DEEPEST:
            yield f"{indent}...", "", "", ""
        elif values <= _MOST_VALUES and row["depth"] < _DEEPEST:
            label = re.sub(r'^\["(.+)"\]$', r"\1", row["label"]) or "state"
            size = size_text(row["bytes"]) if "bytes" in row else ""
            yield indent + label, row["type"], _summary(row), size


def _dotted(path: str) -> str:
    return ".".join(re.findall(r'[^][".]+', path.removeprefix("state")))


def _summary(row: Mapping[str, Any]) -> str:
    if "same_as" in row:
        return f"= {row['same_as']}"
    if "items" in row:
        return count_text(row["items"], "item")
    if "shape" in row:
        return f"{row['dtype']} {row['shape']} {row.get('device', '')}".rstrip()
    text = "" if "bytes" in row else row["hex"] if "hex" in row else repr(row["value"])
    return text if len(text) <= 48 else f"{text[:45]}..."


def verify(path: str) -> None:
    if run := Directory.at(path):
        _runs.verify(run)
    else:
        show(_with(path, _verified))


def _verified(archive: Archive) -> str:
    archive.verify()
    path = shown(archive.path)
    if archive.chain.table is None:
        return f"{path}: a well-formed safetensors file. It has no checksums to compare."
    verdict = f"{path}: whole. Every byte matches its checksum"
    if needed := len(archive.chain.links) - 1:
        verdict += f", also in the {count_text(needed, 'file')} that it depends on"
    if types := archive.reader.unregistered():
        verdict += f". To load it, a program must register {', '.join(map(repr, types[:10]))}"
    return f"{verdict}."


def diff(a: str, b: str, *, as_json: bool, key: str | None) -> bool:
    def compare() -> list[Any]:
        with Archive(_whole(a)) as one, Archive(_whole(b)) as other:
            return [*differences(*_side(one, key), *_side(other, key), key)]

    found = retried(compare)
    measured = [difference for difference in found if difference.largest is not None]
    # Counters differ by more than weights ever do, so tensors come first.
    largest = max(measured, key=lambda d: ("elements" in d.what, d.largest), default=None)
    if as_json:
        show_json(
            {
                "equal": not found,
                "first": found[0]._asdict() if found else None,
                "largest": largest and largest._asdict(),
                "differences": [difference._asdict() for difference in found],
            }
        )
    elif not found:
        show("The archives are equal.")
    else:
        show(f"{count_text(len(found), 'difference')}, the first at {plain(found[0].path)}")
        show_table([d[:2] for d in found[:_MOST_DIFFERENCES]], align="<<", indent=2)
        if len(found) > _MOST_DIFFERENCES:
            show("  ... (--json lists them all)")
        if largest is not None:
            show(f"largest: {largest.largest:.6g} at {plain(largest.path)}")
    return bool(found)


def _whole(path: str) -> str:
    """Choose a run's checkpoint now, or damage would be found later and blamed on both runs."""

    def checked(archive: Archive) -> str:
        if archive.path != path:
            archive.check_restores()
        return archive.path

    return _with(path, checked)


def _side(archive: Archive, key: str | None) -> tuple[Inspector, Any]:
    """Select a key. A flat file of weights, as `convert --key` writes, stands for it as a whole."""
    items = archive.reader.items
    is_flat = {*map(archive.reader.type_of, items.values())} == {"torch.Tensor"}
    return archive.select(None if is_flat and key not in items else key)


def convert(source: str, output: str, *, from_pickle: bool, key: str | None) -> None:
    with _writing(output, source), tempfile.TemporaryDirectory() as folder:
        if from_pickle:
            is_final = key is None and output.lower().endswith(ARCHIVE_SUFFIX)
            archive = output if is_final else join(folder, split(source)[1])
            Snapshot(read_pickle(source)).write(archive, like=[source])
            log_read(source, "pickle")
            if is_final:
                return
            source = archive
        _with(source, partial(_convert, output=output, key=key))


def average(path: str, output: str, *, last: int, key: str) -> None:
    if (run := Directory.at(path)) is None:
        raise FileError(
            f"{path} is not the directory of a run. Give the folder of its checkpoints."
        )
    if not output.lower().endswith(ARCHIVE_SUFFIX):
        raise ArgumentError(f"{output} would be a safetensors file. End its name in .safetensors.")
    with _writing(output, path):
        chosen = retried(partial(store_internal.average, run, last, key, output))
        show(f"averaged steps {', '.join(str(checkpoint.step) for checkpoint in chosen)}")


@contextmanager
def _writing(output: str, source: str) -> Iterator[None]:
    if not is_url(output):
        check_writable(output)
    if look_up(output) and (run := Directory.at(source)):
        check_outputs([output], map(run.path, filter(run.is_own, names(run.place))))
    began = time.monotonic()
    yield
    show(f"wrote {shown(output)} ({size_text(log_write(output, began))})")


def _convert(archive: Archive, output: str, key: str | None) -> None:
    files = archive.files()
    check_outputs([output], files)
    if output.lower().endswith(ARCHIVE_SUFFIX):
        archive.write(output, key)
        return
    with needs_extra("Writing a PyTorch file"):
        import torch
    state = archive.load(key, Options("cpu"))

    def write(path: Path) -> None:
        with path.open("wb") as file:
            try:
                torch.save(state, file)
            except (RuntimeError, pickle.PicklingError) as error:
                raise ArchiveError(
                    f"torch.save cannot write {archive.path} to {output}: {error}. "
                    "Keep it as an archive."
                ) from error

    store(output, write, files)
