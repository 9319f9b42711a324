"""Choose each weight's format so that the plan is cheap and its error within the budget.

One probe for each weight and scheme shows what quantising it does to the outputs. Squared errors
add up, so a knapsack gives the cheapest plan for any predicted error. Real runs then find the
prediction whose measured error just meets the budget. No decision depends on timing.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from netwright.exporter._schemes._scheme import Format, Plan
from netwright.exporter._schemes._weights import Weight
from netwright.exporter._search._candidates import Candidates
from netwright.exporter._search._evaluator import Evaluator, Progress
from netwright.exporter._search._knapsack import Errors, Size, cheapest
from netwright.exporter._search._sensitivity import Prober

_PROBE_BITS = 5
_TRIALS = 7


class Search:
    def __init__(
        self,
        candidates: Candidates,
        formats: Mapping[Weight, Sequence[Format]],
        objective: Size,
        evaluator: Evaluator,
        budget: float,
        progress: Progress,
    ) -> None:
        self._candidates = candidates
        self._objective = objective
        self._evaluator = evaluator
        self._budget = budget
        self._progress = progress
        self._formats = dict(formats)
        self._errors: Errors = {}
        self.tried: list[tuple[Plan, float]] = []
        self.unreached: list[Weight] = []
        # For those. With b bits, a weight's own relative error is about 2 / 2**b.
        self.least_bits = max(8, math.ceil(math.log2(2 / max(budget, 2**-15))))
        self.protected: list[Weight] = []

    def plans(self) -> list[Plan]:
        """Return the plans that met the budget on samples that no quantiser saw, best first."""
        fixed = self._protect_shapes()
        weights = [weight for weight, own in self._formats.items() if own]
        if weights and (plan := self._unbeatable(weights, fixed)):
            return [plan]
        for errors in self._predictions(weights) if weights else ():
            self._errors = self._errors or errors
            self._descend(errors, fixed)
        total = self._objective.total
        passing = [plan for plan, error in self.tried if error <= self._budget]
        return sorted((plan for plan in passing if total(plan) < total({})), key=total)

    def error(self, plan: Plan, *, as_measured: bool = False) -> float:
        parts = [*self._evaluator.unseen, *self._evaluator.others]
        trial = self._candidates.trial(self._evaluator, plan, parts)
        bound = trial.bound(self._budget)
        return max(map(trial.error, self._evaluator.unseen)) if as_measured else bound

    def predicted(self, weight: Weight, format: Format) -> float | None:
        """Return what a weight adds to the error, in units that add up over weights."""
        if weight not in self._errors or format not in self._formats[weight]:
            return None
        return float(self._errors[weight][self._formats[weight].index(format)])

    def _unbeatable(self, weights: Sequence[Weight], fixed: Plan) -> Plan:
        """Return the cheapest plan of all if it meets the budget, which spares every probe."""
        free = {weight: np.zeros(len(self._formats[weight])) for weight in weights}
        plan = {**cheapest(self._objective, self._formats, free, 1)[0], **fixed}
        if not plan or any(format.bits < self.least_bits for format in plan.values()):
            return {}  # narrow codes everywhere hardly ever pass
        self._progress("trying plans", 0, _TRIALS)
        self.tried.append((plan, error := self.error(plan)))
        return plan if error <= self._budget else {}

    def _protect_shapes(self) -> Plan:
        """Settle the weights that decide sizes, if quantising them at all changes an output's."""
        deciding = [w for w, own in self._formats.items() if w.decides_shapes and own]
        deciding.sort(key=lambda weight: weight.tensor.size)
        if not deciding:
            return {}

        def keeps_shapes(plan: Plan) -> bool:
            self._progress("checking that shapes stay", 0, 1)
            trial = self._candidates.trial(self._evaluator, plan, self._evaluator.seen)
            return all(
                max(trial.distances(part).values()) < np.inf for part in self._evaluator.seen
            )

        if keeps_shapes({weight: _nearest(self._formats[weight], 6) for weight in deciding}):
            return {}
        fine = {w: f for w in deciding if (f := _nearest(self._formats[w], 16)).bits == 16}
        self.protected = deciding
        for weight in deciding:
            self._formats[weight] = []
        for exact in (0, 0.25, 0.5, 0.75) if fine else ():
            plan = dict(list(fine.items())[int(exact * len(fine)) :])
            if keeps_shapes(plan):
                self.tried.append((plan, self.error(plan)))
                return plan
        return {}

    def _predictions(self, weights: Sequence[Weight]) -> list[Errors]:
        """Predict each format's error, once for each guide that the metric names."""
        prober = Prober(self._candidates, self._evaluator)
        effects = {}
        shares = {}
        for number, weight in enumerate(weights):
            self._progress("measuring each layer's sensitivity", number, len(weights))
            formats = self._formats[weight]
            shares[weight] = np.zeros(len(formats))
            effects[weight] = np.zeros((len(formats), 2))
            for group in _probed_together(formats):
                own = [format for alike in group for format in alike]
                places = [formats.index(format) for format in own]
                losses = np.hstack([a[0].scheme.losses(weight, a) for a in group], dtype=float)
                probes = list(dict.fromkeys(_nearest(own, bits) for bits in (_PROBE_BITS, 8, 16)))
                for probe in probes:
                    if np.isfinite(effect := prober.effect(weight, probe)).all():
                        break
                more = np.hstack([a[0].scheme.unprobed_losses(weight, a) for a in group])
                share = (losses + more) / max(losses[own.index(probe)], 1e-300)
                # A weight that the samples never reach matters too, as does one that breaks.
                least = 0 if probe is probes[0] else probe.bits
                if prober.is_nothing(effect) and losses[own.index(probe)]:
                    self.unreached.append(weight)
                    least = self.least_bits
                share[[format.bits < least for format in own]] = np.inf
                shares[weight][places] = share
                effects[weight][places] = effect
        floats = len(self._evaluator.floats)
        guides = self._evaluator.metric.guides(floats, len(self._evaluator.names) - floats)
        return [_scaled(shares, {w: e[:, int(g)] for w, e in effects.items()}) for g in guides]

    def _descend(self, errors: Errors, fixed: Plan) -> None:
        """Move the predicted error until the measured one is just under the budget."""
        metric = self._evaluator.metric
        power = metric.power
        aim = metric.aim
        target = self._budget**power
        low = 0.0
        high = np.inf
        for number in range(3 * _TRIALS):
            self._progress("trying plans", min(number, _TRIALS), _TRIALS)
            chosen, predicted = cheapest(self._objective, self._formats, errors, target)
            plan = {**chosen, **fixed}
            error = next((error for known, error in self.tried if known == plan), None)
            if error is None:
                self.tried.append((plan, error := self.error(plan)))
            if error <= self._budget:
                low = target
            else:
                high = min(target, predicted or target)
            is_close = metric.close_enough <= error / self._budget <= 1 or high < 1.02 * low
            if is_close or (number + 1 >= _TRIALS and low):
                return
            step = np.clip(aim * self._budget / max(error, 1e-30), 1 / 8, 8)
            target *= step**power
            if not low < target < high:
                target = (low * high) ** 0.5 if low and high < np.inf else high * step**power


def _probed_together(formats: Sequence[Format]) -> list[list[list[Format]]]:
    """Group formats by their scheme, and those by whether their losses can be compared."""
    groups: dict[object, list[list[Format]]] = {}
    for scheme in dict.fromkeys(format.scheme for format in formats):
        own = [format for format in formats if format.scheme is scheme]
        groups.setdefault(scheme.loss_unit or scheme, []).append(own)
    return list(groups.values())


def _nearest(formats: Sequence[Format], bits: int) -> Format:
    return min(formats, key=lambda format: (abs(format.bits - bits), -format.block))


def _scaled(shares: Errors, effects: Errors) -> Errors:
    """Scale by each probe's effect. A coarse metric can miss one, which is no proof of none."""
    seen = [e for own in effects.values() for e in dict.fromkeys(own) if 0 < e < np.inf]
    least = float(np.quantile(seen, 0.1)) if seen else 1e-4
    with np.errstate(invalid="ignore"):
        return {w: share * np.where(effects[w], effects[w], least) for w, share in shares.items()}
