"""Inspect, verify, diff and convert for archives."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import safetensors

import netwright
from netwright._extras import needs_extra
from netwright._io.files import check_writable, replacing
from netwright._wording import count_text, plain, size_text
from netwright.archive._internal import Survey, differences
from netwright.cli._terminal import show, show_json, show_table
from netwright.errors import ArchiveError

_MOST_VALUES = 8  # shown of a list of plain values
_MOST_DIFFERENCES = 20
_DEEPEST = 12


def inspect(path: Path, *, as_json: bool) -> None:
    with Survey(str(path)) as survey:
        rows, reader = list(survey.rows()), survey.reader
    version = reader.metadata.get("netwright.version")
    size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
    if as_json:
        items = [{k: v for k, v in row.items() if k not in ("depth", "label")} for row in rows]
        show_json({"kind": "archive", "version": version, "size": size, "items": items})
        return
    kind = f"archive, version {version}" if version else "plain safetensors file"
    show(f"{plain(path)}: {kind}, {size_text(size)}")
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


def _summary(row: dict[str, Any]) -> str:
    if "same_as" in row:
        return f"= {row['same_as']}"
    if "items" in row:
        return count_text(row["items"], "item")
    if "shape" in row:
        return f"{row['dtype']} {row['shape']} {row.get('device', '')}".rstrip()
    text = "" if "bytes" in row else row["hex"] if "hex" in row else repr(row["value"])
    return text if len(text) <= 48 else f"{text[:45]}..."


def verify(path: Path) -> None:
    with Survey(str(path)) as survey:
        survey.verify()
        reader = survey.reader
    try:
        safetensors.safe_open(reader.path, "numpy")
    except safetensors.SafetensorError as error:
        raise reader.damaged(f"the safetensors library refuses it ({error})") from error
    if reader.table is None:
        show(f"{plain(path)}: a well-formed safetensors file. It has no checksums to compare.")
    else:
        show(f"{plain(path)}: whole. Every byte matches its checksum.")


def diff(a: Path, b: Path, *, as_json: bool) -> bool:
    with Survey(str(a)) as first, Survey(str(b)) as second:
        found = list(differences(first, second))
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


def convert(source: Path, output: Path, *, from_pickle: bool) -> None:
    check_writable(output)
    if from_pickle:
        netwright.save(_read_pickle(source), output)
    elif output.suffix == ".safetensors":
        with needs_extra("Rewriting an archive"):
            import torch  # noqa: F401
        netwright.save(netwright.load(source, device="cpu", unknown="keep"), output)
    else:
        _write_pickle(netwright.load(source, device="cpu"), source, output)
    show(f"wrote {plain(output)} ({size_text(output.stat().st_size)})")


def _read_pickle(path: Path) -> Any:
    with needs_extra("Reading a PyTorch file"):
        import torch
    try:
        # An open file, since torch would go by a path's suffix.
        with path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        name = re.search(r"GLOBAL ([\w.]+)", str(error))
        raise ArchiveError(
            f"{path} holds {name[1] if name else 'something'}, which cannot be read without "
            "running code from the file. If you trust it, load it in Python with "
            "torch.load(path, weights_only=False) and pass the result to netwright.save."
        ) from error
    except Exception as error:  # a damaged pickle can raise anything
        whole = (
            "is no file of torch.save" if zipfile.is_zipfile(path) else "is damaged or truncated"
        )
        raise ArchiveError(f"{path} {whole} ({error!s:.100}). Save or copy it again.") from error


def _write_pickle(state: Any, source: Path, output: Path) -> None:
    with needs_extra("Writing a PyTorch file"):
        import torch
    with replacing(output) as temporary, temporary.open("wb") as file:
        try:
            torch.save(state, file)
        except (RuntimeError, pickle.PicklingError) as error:
            raise ArchiveError(
                f"torch.save cannot write {source} to {output}: {error}. Keep it as an archive."
            ) from error
