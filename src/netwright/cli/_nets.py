"""inspect, verify and diff for ONNX models and Caffe2 nets."""

from collections.abc import Sequence
from pathlib import Path

import netwright
from netwright._onnx import feeds
from netwright._wording import count_text, plain, size_text
from netwright.cli._paths import load_net
from netwright.cli._samples import read_batch
from netwright.cli._terminal import show, show_json, show_table
from netwright.errors import GraphError
from netwright.graph import _internal as graph_internal
from netwright.graph._internal import dialect_of

_DIFFERENCES_SHOWN = 40


def inspect(file: Path, *, as_json: bool) -> None:
    model = load_net(file).ir
    found = graph_internal.survey(model)
    if as_json:
        show_json(found)
        return
    opsets = "".join(f", {plain(domain)} opset {v}" for domain, v in found["opsets"].items())
    show(
        f"{plain(file)}: {dialect_of(model).name}{opsets}, "
        f"{count_text(found['parameters'], 'parameter')} in {size_text(found['bytes'])}"
    )
    tables = {
        "inputs": ("<<", found["inputs"].items()),
        "outputs": ("<<", found["outputs"].items()),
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


def diff(a: Path, b: Path, *, samples: Sequence[Path], as_json: bool) -> bool:
    nets = [load_net(a), load_net(b)]
    found = list(graph_internal.differences(nets[0].ir, nets[1].ir))
    divergence = None
    if batches := [read_batch(path) for path in samples]:
        if not dialect_of(nets[0].ir).is_onnx:
            nets = [netwright.caffe2.to_onnx(net, sample=batches[0]) for net in nets]
        for net in nets:
            batches = [
                feeds.checked(net.ir, batch, str(path))
                for batch, path in zip(batches, samples, strict=True)
            ]
        divergence = graph_internal.first_divergence(nets[0].ir, nets[1].ir, batches)
    if as_json:
        show_json({"differences": found} | ({"divergence": divergence} if samples else {}))
        return bool(found or divergence)
    for item in found[:_DIFFERENCES_SHOWN]:
        if "distance" in item:
            change = f"values differ by {item['distance']:.3g} (relative)"
        elif None in (item["a"], item["b"]):
            change = f"only in {a if item['a'] else b}: {item['a'] or item['b']}"
        else:
            change = f"{item['a']} -> {item['b']}"
        show(plain(f"{item['kind']} {item['name']}: {change}"))
    if len(found) > _DIFFERENCES_SHOWN:
        show(f"and {len(found) - _DIFFERENCES_SHOWN:,} more, which --json lists")
    if not found:
        show("the nets have the same structure and weights")
    if divergence:
        show(
            f"they first diverge at tensor {divergence['tensor']!r}, written by "
            f"{plain(divergence['operator'])} node {divergence['node']!r}: "
            f"by {divergence['distance']:.3g} (relative)"
        )
    elif samples:
        show("every tensor that both compute agrees on the samples")
    return bool(found or divergence)
