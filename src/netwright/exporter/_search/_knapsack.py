"""The cheapest plan for a predicted error. Cheap means few bytes, or little modelled time."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from netwright.exporter._schemes._cost import float_time
from netwright.exporter._schemes._scheme import Format, Plan, Scheme
from netwright.exporter._schemes._weights import Weight
from netwright.exporter._schemes._workload import Workload

_BINS = 8192
_ROUNDS = 3


Errors = Mapping[Weight, np.ndarray]  # for each of a weight's formats; they add up over weights


class Size:
    """The objective of `optimize="size"`."""

    def __init__(self, weights: Sequence[Weight], schemes: Sequence[Scheme], workload: Workload):
        self.weights = weights
        self.schemes = schemes
        self.workload = workload

    def size(self, plan: Plan) -> int:
        return sum(size_of(weight, plan.get(weight)) for weight in self.weights)

    def time(self, plan: Plan) -> float | None:
        return None

    def gains(self, weight: Weight, format: Format) -> bool:
        return size_of(weight, format) < size_of(weight, None)

    def price(self, weight: Weight, format: Format | None) -> float:
        return size_of(weight, format)

    def overhead(self, plan: Plan) -> float:
        """Return the part of a plan's price that depends on neighbours."""
        return 0.0

    def total(self, plan: Plan) -> float:
        return sum(self.price(w, plan.get(w)) for w in self.weights) + self.overhead(plan)


class Speed(Size):
    """The objective of `optimize="speed"`: modelled seconds, and size where those are level."""

    def __init__(self, weights: Sequence[Weight], schemes: Sequence[Scheme], workload: Workload):
        super().__init__(weights, schemes, workload)
        self._times: dict[tuple[Weight, Format | None], float] = {}
        worth = max(scheme.worth_of_size for scheme in schemes)
        self._a_byte = worth * (self.time({}) or 1e-9) / max(self.size({}), 1)

    def _time(self, weight: Weight, format: Format | None) -> float:
        if (weight, format) not in self._times:
            self._times[weight, format] = (
                format.scheme.time(weight, format) if format else float_time(weight, self.workload)
            )
        return self._times[weight, format]

    def time(self, plan: Plan) -> float:
        return sum(self._time(w, plan.get(w)) for w in self.weights) + self.overhead(plan)

    def gains(self, weight: Weight, format: Format) -> bool:
        is_slower = self._time(weight, format) > self._time(weight, None)
        return super().gains(weight, format) and (format.scheme.has_overhead or not is_slower)

    def price(self, weight: Weight, format: Format | None) -> float:
        return self._time(weight, format) + self._a_byte * size_of(weight, format)

    def overhead(self, plan: Plan) -> float:
        return sum(scheme.overhead(plan) for scheme in self.schemes)


OBJECTIVES = {"size": Size, "speed": Speed}


def size_of(weight: Weight, format: Format | None) -> int:
    return weight.tensor.nbytes if format is None else format.scheme.size(weight, format)


def cheapest(
    objective: Size, formats: Mapping[Weight, Sequence[Format]], errors: Errors, target: float
) -> tuple[Plan, float]:
    """Return the cheapest plan found whose errors sum to at most `target`, and that sum.

    What depends on neighbours is priced as a change to the last round's plan, which at first has
    every chain whole.
    """
    options = {weight: [*formats[weight], None] for weight in errors}
    own = {w: np.array([objective.price(w, f) for f in options[w]], float) for w in errors}
    found = [_knapsack(formats, own, errors, target)]
    chained = {w: [f for f in formats[w] if f.scheme.has_overhead] for w in errors}
    if not any(chained.values()):
        return found[0]
    around: Plan = {w: min(fs, key=partial(objective.price, w)) for w, fs in chained.items() if fs}
    for _ in range(_ROUNDS):
        prices = {
            w: own[w] + [objective.overhead(_changed(around, w, f)) for f in options[w]]
            for w in errors
        }
        found.append(_knapsack(formats, prices, errors, target))
        if found[-1][0] == around:
            break
        around = found[-1][0]
    plans = [_without_slow_chains(objective, plan) for plan, _ in found]
    best = min(plans, key=objective.total)
    return best, sum(errors[w][formats[w].index(f)] for w, f in best.items())


def _without_slow_chains(objective: Size, plan: Plan) -> Plan:
    """Drop each chain that is slower than floats. No single weight's change can find that."""
    for scheme in objective.schemes:
        for chain in list(scheme.chains(plan)):
            without = {weight: format for weight, format in plan.items() if weight not in chain}
            if (objective.time(without) or 0) < (objective.time(plan) or 0):
                plan = without
    return plan


def _changed(plan: Plan, weight: Weight, format: Format | None) -> Plan:
    return {**plan, weight: format} if format else {w: f for w, f in plan.items() if w != weight}


def _knapsack(
    formats: Mapping[Weight, Sequence[Format]], prices: Errors, errors: Errors, target: float
) -> tuple[Plan, float]:
    """Each weight's last price is that of staying as it is."""
    totals = np.zeros(_BINS + 1)
    steps = []
    for weight, error in errors.items():
        bins = np.ceil(np.nan_to_num(error / target * _BINS, nan=np.inf).clip(0, _BINS + 1))
        options = np.full((len(error) + 1, _BINS + 1), np.inf)
        options[-1] = totals + prices[weight][-1]
        for row, price, used in zip(options, prices[weight], bins.astype(int), strict=False):
            row[used:] = totals[: _BINS + 1 - used] + price
        totals = options.min(0)
        steps.append((weight, options.argmin(0), bins))
    plan = {}
    left = _BINS
    total = 0.0
    for weight, choices, bins in reversed(steps):
        if (choice := choices[left]) < len(bins):
            plan[weight] = formats[weight][choice]
            left = left - int(bins[choice])
            total += errors[weight][choice]
    return dict(reversed(plan.items())), total
