"""How far apart two nets' outputs are on the same inputs, and where that distance grows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypedDict

import numpy as np
import onnx_ir as ir

from netwright._onnx.distance import from_sums, is_float, squared_distance
from netwright._onnx.passes import seed_random, with_outputs
from netwright._onnx.runtime import Session
from netwright._onnx.walk import computed_from_inputs, copy_model, name_of, reads

Batch = Mapping[str, object]

# Below this relative distance, two orders of summation differ as much.
_NOISE = 1e-6


class Step(TypedDict):
    """A tensor that both nets compute. `before` is the largest distance among its sources."""

    tensor: str
    node: str
    operator: str
    before: float
    distance: float


class Divergence(NamedTuple):
    outputs: dict[str, float]  # of the outputs that both nets have
    steps: list[Step]  # the tensors at which the distance grows, in the order they are computed


def divergence(a: ir.Model, b: ir.Model, batches: Sequence[Batch]) -> Divergence:
    """Run both nets. Each gets those arrays of a batch that it has inputs for."""
    names = [name_of(v) for v in a.graph.outputs if v.name in {w.name for w in b.graph.outputs}]
    # The outputs come from the nets as they ship: exposing a tensor stops operators from fusing.
    outputs = _distances(map(copy_model, (a, b)), names, batches, optimise=True)
    both = _computed(a.graph) & _computed(b.graph)
    shared = [name_of(value) for node in a.graph for value in node.outputs if value.name in both]
    apart = _distances((with_outputs(m, shared) for m in (a, b)), shared, batches, optimise=False)
    steps = list[Step]()
    reached = dict[ir.Value, float]()
    for node in a.graph:
        before = max((reached.get(value, 0.0) for value in reads(node)), default=0.0)
        for value in node.outputs:
            reached[value] = now = apart.get(name_of(value), before)
            if now > _NOISE and (now > before or not steps):
                steps.append(
                    Step(
                        tensor=name_of(value),
                        node=name_of(node),
                        operator=node.op_type,
                        before=before,
                        distance=now,
                    )
                )
    return Divergence(outputs, steps)


def _computed(graph: ir.Graph) -> set[str]:
    return {value.name for value in (*computed_from_inputs(graph), *graph.outputs) if value.name}


def _distances(
    models: Iterable[ir.Model], names: Sequence[str], batches: Sequence[Batch], *, optimise: bool
) -> dict[str, float]:
    if not names:
        return {}
    sessions = []
    for model in models:
        seed_random(model)
        sessions.append((Session(model, optimise=optimise), set(map(name_of, model.graph.inputs))))
    sums = {name: np.zeros(2) for name in names}
    for batch in batches:
        left, right = (s.run({n: batch[n] for n in batch if n in takes}) for s, takes in sessions)
        for name in sums:
            sums[name] += squared_distance(left[name], right[name])
    return {name: from_sums(*pair, of_floats=is_float(left[name])) for name, pair in sums.items()}
