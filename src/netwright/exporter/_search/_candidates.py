"""Turn plans into models, and run them, in memory that follows the model and not the plans."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from netwright._onnx.passes import seed_random
from netwright._onnx.runtime import Session
from netwright._onnx.walk import copy_model, opset_of
from netwright.errors import ExportError
from netwright.exporter._capture._source import converted
from netwright.exporter._schemes._scheme import Format, Plan, Quantised, Scheme
from netwright.exporter._schemes._weights import Weight
from netwright.exporter._search._evaluator import Evaluator, Run, Trial
from netwright.exporter._search._metrics import Batch
from netwright.exporter._spill import Spill, on_disk


class Candidates:
    def __init__(self, model: ir.Model, weights: Sequence[Weight], schemes: Sequence[Scheme]):
        self.model = model
        self.weights = weights
        self.schemes = schemes
        self._at_opset = {opset_of(model): model}
        self._quantised: dict[tuple[Weight, Format], Callable[[], Quantised]] = {}
        self._spill = Spill()
        self._originals: dict[str, np.ndarray] = {}
        self._session: Session | None = None

    def obstacle(self, scheme: Scheme) -> str | None:
        """Say why the model cannot have the opset that a scheme needs, if so."""
        try:
            self._base([scheme])
        except ExportError as error:
            return str(error).rstrip(".")
        return None

    def _base(self, schemes: Collection[Scheme]) -> ir.Model:
        opset = max([opset_of(self.model), *(scheme.opset for scheme in schemes)])
        if opset not in self._at_opset:
            self._at_opset[opset] = converted(self.model, opset)
        return self._at_opset[opset]

    def quantised(self, weight: Weight, format: Format) -> Quantised:
        if (weight, format) not in self._quantised:
            found = format.scheme.quantise(weight, format)
            self._quantised[weight, format] = self._spill.keep_fields(found)
        return self._quantised[weight, format]()

    def chosen(self, plan: Plan) -> dict[Weight, Quantised]:
        return {weight: self.quantised(weight, format) for weight, format in plan.items()}

    def rewritten(self, chosen: Mapping[Weight, Quantised]) -> ir.Model:
        """Return a copy of the model with these weights quantised."""
        used = {s: [q for q in chosen.values() if q.format.scheme is s] for s in self.schemes}
        used = {scheme: own for scheme, own in used.items() if own}
        model = copy_model(self._base(used))
        for scheme, own in used.items():
            scheme.rewrite(model, own)
        return model

    def trial(self, evaluator: Evaluator, plan: Plan, parts: Sequence[Sequence[int]]) -> Trial:
        """Run a plan as its file would run."""
        if all(format.scheme.stand_in_is_exact for format in plan.values()):
            return self.probe(evaluator, self.chosen(plan), parts)
        self.release()
        seed_random(model := self.rewritten(self.chosen(plan)))
        return evaluator.trial(lambda: Session(model).run, parts)

    def probe(
        self,
        evaluator: Evaluator,
        chosen: Mapping[Weight, Quantised],
        parts: Sequence[Sequence[int]],
    ) -> Trial:
        """Run a plan quickly: weights are fed to a session, so few are loaded anew."""
        stand_ins = {
            weight: on_disk(q.stand_in()) if weight.lookups and len(chosen) > 1 else q.stand_in()
            for weight, q in chosen.items()
        }
        fed = {weight.name: array for weight, array in stand_ins.items() if array is not None}
        for weight in self.weights:
            if weight.name in fed and len(chosen) > 1:
                self._originals.pop(weight.name, None)
            elif weight.name not in self._originals:
                self._originals[weight.name] = weight.tensor.numpy()
        feeds = self._originals | fed
        if not (rest := {w: chosen[w] for w, array in stand_ins.items() if array is None}):
            return evaluator.trial(partial(self._start, evaluator.is_random, feeds), parts)
        model = self.rewritten(rest)
        feeds = {n: a for n, a in feeds.items() if n in model.graph.initializers}
        model = _with_fed(model, feeds)
        return evaluator.trial(lambda: _feeding(Session(model, optimise=False), feeds), parts)

    def _start(self, anew: bool, feeds: Batch) -> Run:
        if self._session is None or anew:
            self._session = None
            self._session = Session(_with_fed(self.model, feeds))
        return _feeding(self._session, feeds)

    def release(self) -> None:
        """Free what only trials need."""
        self._session = None
        self._originals = {}


def _feeding(session: Session, feeds: Batch) -> Run:
    return lambda batch: session.run({**batch, **feeds})


def _with_fed(model: ir.Model, names: Collection[str]) -> ir.Model:
    """Return a seeded copy that takes these weights as inputs."""
    copy = copy_model(model)
    seed_random(copy)
    for name in names:
        value = copy.graph.initializers.pop(name)
        value.const_value = None
        if not value.is_graph_input():
            copy.graph.inputs.append(value)
    return copy
