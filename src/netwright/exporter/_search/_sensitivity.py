"""What quantising one weight alone does to the outputs."""

from collections.abc import Mapping

import numpy as np

from netwright.exporter._schemes._scheme import Format, Plan, Quantised
from netwright.exporter._schemes._weights import Weight
from netwright.exporter._search._candidates import Candidates
from netwright.exporter._search._evaluator import Evaluator


class Prober:
    def __init__(self, candidates: Candidates, evaluator: Evaluator, most: int | None = None):
        self._candidates = candidates
        self._evaluator = evaluator
        part = evaluator.split.probe or evaluator.split.calibration
        self._part = part[: most or evaluator.metric.enough([evaluator.batches[n] for n in part])]
        count = len(self._part) // 2 // max(len(evaluator.others), 1) or 1
        self._part += [] if most else [n for kind in evaluator.others for n in kind[:count]]
        self._floor = self._measure({})

    def effect(self, weight: Weight, format: Format) -> np.ndarray:
        """Return the change in the float outputs and in the metric, in units that add up."""
        found = self._measure({weight: self._candidates.quantised(weight, format)})
        with np.errstate(invalid="ignore"):
            effect: np.ndarray = np.abs(found - self._floor) ** [1, self._evaluator.metric.power]
        return effect

    def is_nothing(self, effect: np.ndarray) -> bool:
        """Say whether an effect shows that the samples never reach the weight."""
        is_still = effect[0] <= 1e-14 + self._floor[0] and not effect[1] > 1e-12
        return bool(is_still and self._evaluator.floats)

    def are_unreached(self, plan: Plan) -> bool:
        """Say whether quantising these weights changes no output on any batch."""
        evaluator = self._evaluator
        chosen = self._candidates.chosen(plan)
        trial = self._candidates.probe(evaluator, chosen, evaluator.seen)
        distance = max(max(trial.distances(part).values()) for part in evaluator.seen)
        return distance**2 <= 1e-14 + 4 * float(self._floor[0])

    def _measure(self, chosen: Mapping[Weight, Quantised]) -> np.ndarray:
        trial = self._candidates.probe(self._evaluator, chosen, [self._part])
        distances = trial.distances(self._part)
        squared = sum(distances[name] ** 2 for name in self._evaluator.floats)
        return np.array([squared, trial.error(self._part)])
