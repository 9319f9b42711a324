"""Inspect, verify, diff and convert for archives. Each takes a run's directory too."""

import os
import pickle
import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import safetensors

from netwright._extras import needs_extra
from netwright._io.files import check_writable, replacing
from netwright._io.kinds import ARCHIVE_SUFFIX
from netwright._io.outputs import check_outputs
from netwright._io.storage import DamageError, is_url
from netwright._wording import count_text, matches, plain, size_text
from netwright.archive._internal import Inspector, Options, Snapshot, differences, read_pickle
from netwright.cli import _runs
from netwright.cli._paths import log_read, logged_write
from netwright.cli._terminal import show, show_json, show_table, shown
from netwright.errors import ArchiveError, ArgumentError
from netwright.store._internal import Archive, Directory, reading, retried, with_dependents

T = TypeVar("T")

_MOST_VALUES = 8  # shown of a list of plain values
_MOST_DIFFERENCES = 20
_DEEPEST = 12


def _with(use: Callable[..., T], *paths: str) -> T:
    """Return what `use` gives for some archives. A run stands for its newest whole checkpoint."""

    def opened(path: str, place: str) -> Archive:
        with ExitStack() as stack:
            archive = stack.enter_context(Archive(place))
            if place != path:
                archive.check_restores()
            log_read(place, "archive")
            stack.pop_all()
        return archive

    def attempt() -> T:
        with ExitStack() as stack:
            return use(*(stack.enter_context(reading(p, partial(opened, p))) for p in paths))

    try:
        return retried(attempt)
    except DamageError as error:
        raise with_dependents(error, paths[0]) from None


def inspect(path: str, *, as_json: bool, find: str | None = None, plot: Path | None = None) -> None:
    run = Directory.at(path)
    if run is not None and find is None:
        _runs.inspect(run, as_json=as_json, plot=plot)
        return
    if plot is not None:
        raise ArgumentError("--plot draws a run's metrics. Give its directory, and no --find.")
    rows, parts = _with(lambda own: ([*own.reader.rows(own.reader.root)], own.parts()), path)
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
    table = []
    values = 0  # in a row
    for row in rows:
        if '.__dict__["_metadata"][' in row["path"]:  # torch's version of every submodule
            continue
        in_list = "value" in row and re.fullmatch(r"\[\d+\]", row["label"])
        values = values + 1 if in_list else 0
        indent = "  " * row["depth"]
        if values == _MOST_VALUES + 1 or row["depth"] == _DEEPEST:
            table.append((f"{indent}...", "", "", ""))
        elif values <= _MOST_VALUES and row["depth"] < _DEEPEST:
            label = re.sub(r'^\["(.+)"\]$', r"\1", row["label"]) or "state"
            size_cell = size_text(row["bytes"]) if "bytes" in row else ""
            table.append((indent + label, row["type"], _summary(row), size_cell))
    show_table(table, align="<<<>")


def _dotted(path: str) -> str:
    return ".".join(re.findall(r'[^]["]+', path.removeprefix("state")))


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
        show(_with(_verified, path))


def _verified(archive: Archive) -> str:
    archive.verify()
    reader, path = archive.chain, shown(archive.path)
    try:
        if not is_url(reader.path):
            safetensors.safe_open(reader.path, "numpy")
    except FileNotFoundError:  # a live run has pruned it since
        pass
    except safetensors.SafetensorError as error:
        raise reader.damaged(f"the safetensors library refuses it ({error})") from error
    if reader.table is None:
        return f"{path}: a well-formed safetensors file. It has no checksums to compare."
    verdict = f"{path}: whole. Every byte matches its checksum"
    if needed := len(reader.links) - 1:
        verdict += f", also in the {count_text(needed, 'file')} that it depends on"
    if names := archive.reader.unregistered():
        verdict += f". To load it, a program must register {', '.join(map(repr, names[:10]))}"
    return f"{verdict}."


def diff(a: str, b: str, *, as_json: bool, key: str | None = None) -> bool:
    found = _with(lambda one, other: [*differences(*_side(one, key), *_side(other, key))], a, b)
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


def _side(archive: Archive, key: str | None) -> tuple[Inspector, Any]:
    """Select a key. A flat file of weights, as `convert --key` writes, stands for it as a whole."""
    reader = archive.reader
    items = reader.mapping(reader.root) or {}
    is_flat = items and all(reader.type_of(item) == "torch.Tensor" for item in items.values())
    return archive.select(None if is_flat and key not in items else key)


def convert(
    source: str, output: Path, *, from_pickle: bool = False, key: str | None = None
) -> None:
    check_writable(output)
    with logged_write(output):
        if not from_pickle:
            _with(lambda archive: _convert(archive, output, key), source)
        elif key is None:
            _unpickle(source, output)
        else:
            with tempfile.TemporaryDirectory(dir=output.parent) as folder:
                whole = Path(folder, Path(source).name)
                _unpickle(source, whole)
                _with(lambda archive: _convert(archive, output, key), str(whole))
    show(f"wrote {plain(output)} ({size_text(output.stat().st_size)})")


def _unpickle(source: str, output: Path) -> None:
    Snapshot(read_pickle(source)).write(str(output), like=[source])
    log_read(source, "pickle")


def _convert(archive: Archive, output: Path, key: str | None) -> None:
    if any(os.path.realpath(link.path) == os.path.realpath(output) for link in archive.chain.links):
        raise ArgumentError(f"{archive.path} needs {output}. Choose another output.")
    check_outputs([output], archive.files())
    if output.suffix.lower() == ARCHIVE_SUFFIX:
        archive.write(str(output), key)
        return
    with needs_extra("Writing a PyTorch file"):
        import torch
    state = archive.load(key, Options("cpu"))
    with replacing(output, archive.files()) as temporary, temporary.open("wb") as file:
        try:
            torch.save(state, file)
        except (RuntimeError, pickle.PicklingError) as error:
            raise ArchiveError(
                f"torch.save cannot write {archive.path} to {output}: {error}. "
                "Keep it as an archive."
            ) from error
