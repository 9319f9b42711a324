"""Inspect, verify, diff and convert for archives. Each takes a run's directory too."""

import os
import pickle
import re
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

import safetensors

from netwright._extras import needs_extra
from netwright._io.files import check_writable, replacing
from netwright._io.kinds import ARCHIVE_SUFFIX
from netwright._io.storage import is_url
from netwright._wording import count_text, plain, size_text
from netwright.archive import save
from netwright.archive._internal import (
    Inspector,
    Options,
    Row,
    differences,
    is_run,
    naming_dependents,
    newest_whole,
    read_pickle,
    retried,
    write_standalone,
)
from netwright.cli import _runs
from netwright.cli._paths import log_read, logged_write
from netwright.cli._terminal import show, show_json, show_table
from netwright.errors import ArchiveError, ArgumentError

T = TypeVar("T")

_MOST_VALUES = 8  # shown of a list of plain values
_MOST_DIFFERENCES = 20
_DEEPEST = 12


def _with(use: Callable[..., T], *paths: str) -> T:
    """Return what `use` gives for some archives. A run stands for its newest whole checkpoint."""

    def attempt() -> T:
        with ExitStack() as stack:
            opened = (newest_whole(p, _checked) if is_run(p) else Inspector(p) for p in paths)
            archives = [*map(stack.enter_context, opened)]
            for archive in archives:
                log_read(archive.path, "archive")
            return use(*archives)

    with naming_dependents(paths[0]):
        return retried(attempt)


def _checked(path: str) -> Inspector:
    with ExitStack() as stack:
        archive = stack.enter_context(Inspector(path))
        archive.check_restores()
        stack.pop_all()
    return archive


def inspect(path: str, *, as_json: bool) -> None:
    if is_run(path):
        _runs.inspect(path, as_json=as_json)
        return
    rows, parts = _with(lambda archive: (list(archive.rows()), archive.parts()), path)
    version, size = parts[0].links[0].version, sum(part.links[0].file.size for part in parts)
    needs = [link.base.partition("/")[0] for link in parts[0].links if link.base]
    if as_json:
        items = [{k: v for k, v in row.items() if k not in ("depth", "label")} for row in rows]
        about = {"kind": "archive", "version": version, "size": size, "depends_on": needs}
        show_json(about | {"items": items})
        return
    kind = f"archive, version {version}" if version else "plain safetensors file"
    show(f"{plain(path)}: {kind}, {size_text(size)}")
    if needs:
        others = f" and {count_text(len(needs) - 1, 'earlier file')}" if needs[1:] else ""
        show(f"incremental: it needs {plain(needs[0])}{others}")
    table, run = [], 0
    for row in rows:
        if '.__dict__["_metadata"][' in row["path"]:  # torch's version of every submodule
            continue
        in_list = "value" in row and re.fullmatch(r"\[\d+\]", row["label"])
        run = run + 1 if in_list else 0
        indent = "  " * row["depth"]
        if run == _MOST_VALUES + 1 or row["depth"] == _DEEPEST:
            table.append((f"{indent}...", "", "", ""))
        elif run <= _MOST_VALUES and row["depth"] < _DEEPEST:
            label = re.sub(r'^\["(.+)"\]$', r"\1", row["label"]) or "state"
            size_cell = size_text(row["bytes"]) if "bytes" in row else ""
            table.append((indent + label, row["type"], _summary(row), size_cell))
    show_table(table, align="<<<>")


def _summary(row: Row) -> str:
    if "same_as" in row:
        return f"= {row['same_as']}"
    if "items" in row:
        return count_text(row["items"], "item")
    if "shape" in row:
        return f"{row['dtype']} {row['shape']} {row.get('device', '')}".rstrip()
    text = "" if "bytes" in row else row["hex"] if "hex" in row else repr(row["value"])
    return text if len(text) <= 48 else f"{text[:45]}..."


def verify(path: str) -> None:
    if is_run(path):
        _runs.verify(path)
    else:
        show(_with(_verified, path))


def _verified(archive: Inspector) -> str:
    archive.verify()
    reader, path = archive.reader, plain(archive.path)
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
    if names := archive.unregistered():
        verdict += f". To load it, a program must register {', '.join(map(repr, names[:10]))}"
    return f"{verdict}."


def diff(a: str, b: str, *, as_json: bool) -> bool:
    found = _with(lambda first, second: list(differences(first, second)), a, b)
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


def convert(source: str, output: Path, *, from_pickle: bool) -> None:
    check_writable(output)
    with logged_write(output):
        if from_pickle:
            state = read_pickle(source)
            log_read(source, "pickle")
            save(state, output)
        else:
            _with(lambda archive: _convert(archive, output), source)
    show(f"wrote {plain(output)} ({size_text(output.stat().st_size)})")


def _convert(archive: Inspector, output: Path) -> None:
    for link in (link for part in archive.parts() for link in part.links):
        if os.path.realpath(link.path) == os.path.realpath(output):
            raise ArgumentError(f"{archive.path} needs {output}. Choose another output.")
    if output.suffix == ARCHIVE_SUFFIX:
        write_standalone(archive, str(output))
        return
    with needs_extra("Writing a PyTorch file"):
        import torch
    state = archive.load(options=Options("cpu"))
    with replacing(output) as temporary, temporary.open("wb") as file:
        try:
            torch.save(state, file)
        except (RuntimeError, pickle.PicklingError) as error:
            raise ArchiveError(
                f"torch.save cannot write {archive.path} to {output}: {error}. "
                "Keep it as an archive."
            ) from error
