"""`diff` for nets: how far apart the outputs are, where that grows, and which parts differ."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

import netwright
from netwright._onnx import agreement, feeds, storage
from netwright._onnx.walk import name_of
from netwright._wording import count_text, plain, size_text
from netwright.cli._paths import load_net
from netwright.cli._samples import read_batch
from netwright.cli._terminal import show, show_json, show_table
from netwright.errors import GraphError
from netwright.graph import Net
from netwright.graph import _internal as graph_internal
from netwright.graph._internal import Difference, Divergence, dialect_of

_DIFFERENCES_SHOWN = 40
_STEPS_SHOWN = 10
_OPERATORS_SHOWN = 8


def diff(a: Path, b: Path, *, samples: Sequence[Path], as_json: bool) -> bool:
    """Print the comparison, and say whether the nets differ."""
    nets = [load_net(a), load_net(b)]
    models = [net.ir for net in nets]
    found = list(graph_internal.differences(*models))
    measured = None
    failure = ""
    if samples:
        measured = _on_samples(nets, samples)
    elif found and dialect_of(models[0]).is_onnx:
        try:
            measured = _on_made_up_inputs(models)
        except GraphError as error:
            failure = str(error).rstrip(".")
    first = measured.steps[0] if measured and measured.steps else None
    if as_json:
        document: dict[str, object] = {}
        if measured:
            inputs = "samples" if samples else "made up"
            document = {"inputs": inputs, "outputs": measured.outputs, "growth": measured.steps}
        if samples:
            document["divergence"] = first and {k: v for k, v in first.items() if k != "before"}
        show_json(document | {"differences": found})
    else:
        if measured:
            _show_divergence(measured, len(samples))
        elif failure:
            show(f"the outputs were not compared, so give --samples: {plain(failure)}\n")
        _show_differences(found, models, a, b)
    return bool(found or first)


def _on_samples(nets: Sequence[Net], samples: Sequence[Path]) -> Divergence:
    batches = [read_batch(path) for path in samples]
    if not dialect_of(nets[0].ir).is_onnx:
        nets = [netwright.caffe2.to_onnx(net, sample=batches[0]) for net in nets]
    models = [net.ir for net in nets]
    takes = [set(map(name_of, model.graph.inputs)) for model in models]
    for model, own, others in zip(models, takes, reversed(takes), strict=True):
        for batch, path in zip(batches, samples, strict=True):
            given = {
                name: array for name, array in batch.items() if name in own or name not in others
            }
            batch.update(feeds.checked(model, given, str(path)))
    return graph_internal.divergence(models[0], models[1], batches)


def _on_made_up_inputs(models: Sequence[ir.Model]) -> Divergence:
    batch = agreement.first_run(models[0]).batch
    takes = set(map(name_of, models[1].graph.inputs))
    agreement.seeded_session(models[1]).run({n: batch[n] for n in batch if n in takes})  # it ends
    return graph_internal.divergence(models[0], models[1], [batch])


def _show_divergence(measured: Divergence, samples: int) -> None:
    where = (
        count_text(samples, "sample file")
        if samples
        else "made-up inputs (give --samples for real ones)"
    )
    if measured.outputs:
        show(f"relative distance of the outputs, on {where}")
        show_table(
            [(name, f"{d:.3g}") for name, d in measured.outputs.items()], align="<>", indent=2
        )
    else:
        show("the nets have no output of the same name")
    if not measured.steps:
        show(f"every tensor that both compute agrees on the {'samples' if samples else 'inputs'}\n")
        return
    first = measured.steps[0]
    steps = measured.steps
    show(
        f"\nthey first diverge at tensor {first['tensor']!r}, written by "
        f"{plain(first['operator'])} node {first['node']!r}: by {first['distance']:.3g} (relative)"
    )
    largest = sorted(steps, key=lambda step: step["before"] - step["distance"])[:_STEPS_SHOWN]
    show("\nwhere the error grows" + (" most" if len(largest) < len(steps) else ""))
    rows = [
        (f"{step['before']:.3g}", "->", f"{step['distance']:.3g}", step["operator"], step["tensor"])
        for step in steps
        if step in largest
    ]
    show_table(rows, align="><<<<", indent=2)
    show()


def _show_differences(
    found: list[Difference], models: Sequence[ir.Model], a: Path, b: Path
) -> None:
    if not found:
        show("the nets have the same structure and weights")
    gone = [item for item in found if item["kind"] == "weight" and item["b"] is None]
    added = [item for item in found if item["kind"] == "weight" and item["a"] is None]
    sizes = [storage.weight_bytes(model) for model in models]
    listed = found
    if gone and added and sizes[0] != sizes[1]:  # as in an export, whose nodes mostly unpack them
        listed = [
            item for item in found if item["kind"] not in ("weight", "node") or "distance" in item
        ]
        show(
            f"{count_text(len(gone), 'weight')} stored in another way: all weights take "
            f"{size_text(sizes[0])} -> {size_text(sizes[1])}"
        )
        before, after = (Counter(graph_internal.operator_counts(model)) for model in models)
        changes = sorted(before | after, key=lambda name: -abs(after[name] - before[name]))
        texts = [f"{n} {after[n] - before[n]:+,}" for n in changes if after[n] != before[n]]
        if texts:
            more = ", ..." * (len(texts) > _OPERATORS_SHOWN)
            show(plain(f"operators: {', '.join(texts[:_OPERATORS_SHOWN])}{more}"))
    for item in listed[:_DIFFERENCES_SHOWN]:
        if "distance" in item:
            change = f"values differ by {item['distance']:.3g} (relative)"
        elif None in (item["a"], item["b"]):
            change = f"only in {a if item['a'] else b}: {item['a'] or item['b']}"
        else:
            change = f"{item['a']} -> {item['b']}"
        show(plain(f"{item['kind']} {item['name']}: {change}"))
    if rest := len(found) - len(listed[:_DIFFERENCES_SHOWN]):
        show(f"--json lists {count_text(rest, 'more difference')}")
