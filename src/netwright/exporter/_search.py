"""Choose each weight's format so that the file is small and the error within the budget.

One probe for each weight shows what its rounding does to the outputs. Squared errors add up, so a
knapsack gives the smallest plan for any predicted error. Real runs then find the prediction whose
measured error just meets the budget. No decision depends on timing.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from netwright._onnx.distance import is_float
from netwright._onnx.runtime import Session
from netwright._onnx.walk import copy_model, seed_random
from netwright.exporter._judge import Batch, Judge, Run, Trial
from netwright.exporter._rounding import HALF, Format, Rounded, losses, round_matrix
from netwright.exporter._weights import Weight

Plan = dict[Weight, Format]
Progress = Callable[[str, int, int], None]

_BLOCKS = (None, 128, 64, 32, 16)
_PROBE_BITS = 5
_TRIALS = 7
_CLOSE_ENOUGH = 0.985
_BINS = 8192
# On other samples like these, the error is to stay within 1.05 budgets, at three standard errors.
# Two are too few: of the dozen plans tried, the one that was measured luckiest wins.
_DOUBT, _SLACK = 3, 1.05


def formats_of(weight: Weight) -> list[Format]:
    formats = [weight.format(bits, block) for bits in range(2, 9) for block in _BLOCKS]
    formats += [weight.format(bits, block) for bits in (9, 10, 12) for block in (None, 64)]
    return [*dict.fromkeys(formats), weight.format(16), *([HALF] if weight.fits_half() else [])]


class Search:
    def __init__(
        self,
        model: ir.Model,
        formats: Mapping[Weight, Sequence[Format]],
        judge: Judge,
        budget: float,
        progress: Progress,
    ) -> None:
        self._judge, self._budget, self._progress = judge, budget, progress
        self._formats = {
            w: [f for f in own if w.size(f) < w.size(None)] for w, own in formats.items()
        }
        self._originals = {weight.name: weight.tensor.numpy() for weight in formats}
        self._model = _fed_weights(model, list(formats))
        self._session: Session | None = None
        self._rounded: dict[Weight, dict[Format, Rounded]] = {weight: {} for weight in formats}
        self._unseen = [part for part in (judge.probe, judge.held_out) if part] or [judge.all]
        self.tried: list[tuple[Plan, float]] = []

    def rounded(self, plan: Plan) -> dict[Weight, Rounded]:
        for weight, format in plan.items():
            cache = self._rounded[weight]
            known = cache.pop(format, None)
            cache[format] = known or round_matrix(weight.matrix(), format, weight.feedback)
            if len(cache) > 3:
                del cache[next(iter(cache))]
        return {weight: self._rounded[weight][format] for weight, format in plan.items()}

    def plans(self) -> list[Plan]:
        """Return the plans that met the budget on samples that rounding never saw, best first."""
        fixed = self._protect_shapes()
        weights = [weight for weight, own in self._formats.items() if own and weight not in fixed]
        for costs in self._costs(weights) if weights else ():
            self._descend(costs, fixed)
        passing = [plan for plan, error in self.tried if error <= self._budget]
        self._session = None
        return sorted(passing, key=self.size)

    def size(self, plan: Plan) -> int:
        return sum(weight.size(plan.get(weight)) for weight in self._formats)

    def _trial(self, plan: Plan, parts: Sequence[Sequence[int]]) -> Trial:
        rounded = {w.name: w.array(r.matrix()) for w, r in self.rounded(plan).items()}
        return self._judge.trial(partial(self._start, self._originals | rounded), parts)

    def _start(self, weights: Batch) -> Run:
        if self._session is None or self._judge.is_random:
            self._session = None
            self._session = Session(self._model)
        session = self._session
        return lambda batch: session.run({**batch, **weights})

    def _protect_shapes(self) -> Plan:
        """Settle the weights that decide sizes, if rounding them at all changes an output's."""
        deciding = [w for w, own in self._formats.items() if w.decides_shapes and own]
        deciding.sort(key=lambda weight: weight.tensor.size)
        if not deciding:
            return {}

        def keeps_shapes(plan: Plan) -> bool:
            self._progress("checking that shapes stay", 0, 1)
            distances = self._trial(plan, self._judge.parts).distances(self._judge.all)
            return max(distances.values()) < np.inf

        if keeps_shapes({weight: weight.format(6) for weight in deciding}):
            return {}
        fine = {w: w.format(16) for w in deciding if w.format(16) in self._formats[w]}
        for weight in deciding:
            self._formats[weight] = []
        for exact in 0, 0.25, 0.5, 0.75:
            plan = dict(list(fine.items())[int(exact * len(fine)) :])
            if keeps_shapes(plan):
                self.tried.append((plan, self._error(plan)))
                return plan
        return {}

    def _costs(self, weights: Sequence[Weight]) -> list[dict[Weight, np.ndarray]]:
        """Predict each format's squared error: by the float outputs, and by the user's metric."""
        judge = self._judge
        part = judge.probe or judge.calibration
        floats = [name for name, output in judge.expected[0].items() if is_float(output)]

        def effects(plan: Plan) -> np.ndarray:
            trial = self._trial(plan, [part])
            distances = trial.distances(part)
            return np.array([sum(distances[name] ** 2 for name in floats), trial.error(part)])

        floor, loss, shares, effect = effects({}), {}, {}, {}
        for number, weight in enumerate(weights):
            self._progress("probing each weight", number, len(weights))
            own = self._formats[weight]
            loss[weight] = losses(weight.matrix(), own, weight.feedback)
            for bits in _PROBE_BITS, 8, 16:
                probe = min(own, key=lambda f: (abs(f.bits - bits), -f.block))
                if np.isfinite(found := effects({weight: probe})).all():
                    break
            effect[weight] = np.abs(found - floor) ** [1, 2]
            shares[weight] = loss[weight] / max(loss[weight][own.index(probe)], 1e-300)
            # A weight that the samples never reach matters all the same; so does one that breaks.
            unreached = effect[weight][0] <= 1e-14 + floor[0] and not effect[weight][1] > 1e-12
            least = 8 if unreached and floats else probe.bits if bits > _PROBE_BITS else 0
            shares[weight][[format.bits < least for format in own]] = np.inf
        is_default = judge.metric is None and len(floats) == len(judge.expected[0])
        views = [0] if is_default else [0, 1] if floats else [1]
        return [_scaled(shares, {w: e[view] for w, e in effect.items()}) for view in views]

    def _error(self, plan: Plan) -> float:
        """Return the error to hold against the budget: more than measured, if that is noisy."""
        trial = self._trial(plan, self._unseen)
        together = [index for part in self._unseen for index in part]
        error = trial.error(together)
        likely = error + _DOUBT * trial.standard_error(together)
        return max(error, trial.error(self._unseen[-1]), likely / _SLACK)

    def _descend(self, costs: Mapping[Weight, np.ndarray], fixed: Plan) -> None:
        """Move the predicted error until the measured one is just under the budget."""
        target, low, high = self._budget**2, 0.0, np.inf
        for number in range(3 * _TRIALS):
            self._progress("trying plans", min(number, _TRIALS), _TRIALS)
            chosen, predicted = _knapsack(self._formats, costs, target)
            plan = chosen | fixed
            error = next((error for known, error in self.tried if known == plan), None)
            if error is None:
                self.tried.append((plan, error := self._error(plan)))
            if error <= self._budget:
                low = target
            else:
                high = min(target, predicted or target)
            is_close = _CLOSE_ENOUGH * self._budget <= error <= self._budget or high < 1.02 * low
            if is_close or (number + 1 >= _TRIALS and low):
                return
            step = np.clip(0.993 * self._budget / max(error, 1e-30), 1 / 8, 8)
            target *= step**2
            if not low < target < high:
                target = (low * high) ** 0.5 if low and high < np.inf else high * step**2


def _scaled(
    shares: Mapping[Weight, np.ndarray], effects: Mapping[Weight, float]
) -> dict[Weight, np.ndarray]:
    """Scale by each probe's effect. A coarse metric can miss one, which is no proof of none."""
    seen = [effect for effect in effects.values() if 0 < effect < np.inf]
    least = float(np.quantile(seen, 0.1)) if seen else 1e-4
    return {w: share * (effects[w] or least) for w, share in shares.items()}


def _knapsack(
    formats: Mapping[Weight, Sequence[Format]], costs: Mapping[Weight, np.ndarray], target: float
) -> tuple[Plan, float]:
    """Return the smallest plan whose costs sum to at most `target`, and that sum."""
    sizes, steps = np.zeros(_BINS + 1), []
    for weight, cost in costs.items():
        bins = np.ceil(np.nan_to_num(cost / target * _BINS, nan=np.inf).clip(0, _BINS + 1))
        options = np.full((len(cost) + 1, _BINS + 1), np.inf)
        options[-1] = sizes + weight.size(None)
        for row, format, used in zip(options, formats[weight], bins.astype(int), strict=False):
            row[used:] = sizes[: _BINS + 1 - used] + weight.size(format)
        sizes = options.min(0)
        steps.append((weight, options.argmin(0), bins))
    plan, left, total = {}, _BINS, 0.0
    for weight, choices, bins in reversed(steps):
        if (choice := choices[left]) < len(bins):
            plan[weight], left = formats[weight][choice], left - int(bins[choice])
            total += costs[weight][choice]
    return dict(reversed(plan.items())), total


def _fed_weights(model: ir.Model, weights: Sequence[Weight]) -> ir.Model:
    """Return a copy that takes these weights as inputs, so that one session tries every plan."""
    copy = copy_model(model)
    seed_random(copy)
    for weight in weights:
        value: Any = copy.graph.initializers.pop(weight.name)
        value.const_value = None
        if not value.is_graph_input():
            copy.graph.inputs.append(value)
    return copy
