"""Run the samples to gather what the schemes ask for, and to see which rows of tables are read."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from netwright._onnx.passes import with_outputs
from netwright._onnx.runtime import Session
from netwright._onnx.walk import name_of
from netwright.exporter._schemes._weights import Statistic, Weight
from netwright.exporter._search._evaluator import Progress
from netwright.exporter._search._metrics import Batch
from netwright.exporter._spill import Spill

_BYTES_AT_ONCE = 3 << 29


def measure_coverage(model: ir.Model, weights: Sequence[Weight], batches: Sequence[Batch]) -> None:
    """Note what share of each table's rows the samples look up."""
    ids = {
        weight: [n.inputs[1] for n in weight.lookups if n.inputs[1] and n.graph is model.graph]
        for weight in weights
    }
    if not (tables := {w: np.zeros(w.rows, bool) for w in weights if ids[w]}):
        return
    session = Session(with_outputs(model, [value for values in ids.values() for value in values]))
    for batch in batches:
        seen = session.run(batch)
        for weight, touched in tables.items():
            for value in ids[weight]:
                touched[seen[name_of(value)]] = True
    for weight, touched in tables.items():
        weight.coverage = float(touched.mean())


def gather(
    model: ir.Model,
    needs: Mapping[Weight, Iterable[Statistic]],
    batches: Sequence[Batch],
    progress: Progress,
) -> dict[Weight, str]:
    """Give each weight its statistics. Return why, for each weight that lacks one."""
    shared: dict[Hashable, Statistic] = {}
    skipped = {}
    for weight, own in needs.items():
        for wanted in own:
            if wanted.obstacle:
                skipped[weight] = wanted.obstacle
            elif any(value.graph is not model.graph for value in wanted.values):
                skipped[weight] = "calibration cannot see inside If, Loop or Scan"
            else:
                weight.statistics.append(shared.setdefault((type(wanted), wanted.key), wanted))
    rounds: dict[int, list[Statistic]] = {}  # a large model's layers take turns
    for statistic, end in zip(
        shared.values(), accumulate(s.nbytes for s in shared.values()), strict=True
    ):
        rounds.setdefault(end // _BYTES_AT_ONCE, []).append(statistic)
    rng = np.random.default_rng(0)
    spill = Spill()
    for turn, group in enumerate(rounds.values()):
        session = Session(with_outputs(model, [value for own in group for value in own.values]))
        for number, batch in enumerate(batches):
            progress("calibrating", turn * len(batches) + number, len(rounds) * len(batches))
            seen = session.run(batch)
            for statistic in group:
                statistic.add([seen[name_of(v)] for v in statistic.values], len(batches), rng)
        del session, seen
        for statistic in group:
            statistic.finish(spill)
    return skipped
