"""inspect and verify for ONNX models and Caffe2 nets."""

from collections.abc import Collection, Sequence
from pathlib import Path

from netwright._wording import count_text, plain, size_text
from netwright.cli._paths import load_net
from netwright.cli._terminal import show, show_json, show_table
from netwright.errors import GraphError
from netwright.graph import _internal as graph_internal
from netwright.graph._internal import dialect_of


def inspect(file: Path, *, as_json: bool, find: str | None = None) -> None:
    model = load_net(file).ir
    if find is not None:
        _show_matches(file, graph_internal.find_tensors(model, find), find, as_json=as_json)
        return
    found = graph_internal.summary(model)
    if as_json:
        show_json(found)
        return
    opsets = "".join(f", {plain(domain)} opset {v}" for domain, v in found["opsets"].items())
    show(
        f"{plain(file)}: {dialect_of(model).name}{opsets}, "
        f"{count_text(found['parameters'], 'parameter')} in {size_text(found['bytes'])}"
    )
    tables: dict[str, tuple[str, Collection[Sequence[object]]]] = {
        "inputs": ("<<", found["inputs"].items()),
        "outputs": ("<<", found["outputs"].items()),
        "metadata": (
            "<<",
            [(k, t[:60] + "..." * (len(t) > 60)) for k, t in found["metadata"].items()],
        ),
        "operators": ("<>", [(name, f"{n:,}") for name, n in found["operators"].items()]),
        "weights by dtype": (
            "<>>>",
            [
                (
                    name,
                    count_text(row["tensors"], "tensor"),
                    count_text(row["parameters"], "parameter"),
                    size_text(row["bytes"]),
                )
                for name, row in found["dtypes"].items()
            ],
        ),
        "largest weights": (
            "<<<>",
            [(w["name"], w["dtype"], w["shape"], size_text(w["bytes"])) for w in found["largest"]],
        ),
        "waste, which `netwright export` removes": (
            "<>>",
            [
                (kind, count_text(len(row["names"]), "weight"), size_text(row["bytes"]))
                for kind, row in found["waste"].items()
                if row["names"]
            ],
        ),
    }
    for title, (align, rows) in tables.items():
        if rows:
            show(f"\n{title}")
            show_table(rows, align=align, indent=2)


def _show_matches(file: Path, found: list[dict[str, str]], text: str, *, as_json: bool) -> None:
    if as_json:
        show_json({"tensors": found})
    else:
        show(f"{plain(file)}: {count_text(len(found), 'tensor')} with {text!r} in the name")
        show_table([list(row.values()) for row in found], align="<<<", indent=2)


def verify(file: Path) -> None:
    model = load_net(file).ir
    if not dialect_of(model).is_onnx:
        show(f"{plain(file)} is whole: {count_text(len(model.graph), 'Caffe2 operator')}")
        return
    try:
        graph_internal.verify(model)
    except GraphError as error:
        raise GraphError(f"{file}: {error}") from None
    show(f"{plain(file)} is valid ONNX, and ONNX Runtime loads it")
