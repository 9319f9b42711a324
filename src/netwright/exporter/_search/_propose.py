"""From a source, schemes and a goal to the plans that the next stage writes and verifies."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from netwright._onnx.passes import seed_random
from netwright._onnx.runtime import Session
from netwright._onnx.tensors import constants
from netwright._onnx.walk import all_graphs, copy_model, name_of, opset_of
from netwright._wording import count_text
from netwright.errors import ExportError, NetwrightError
from netwright.exporter import _lossless
from netwright.exporter._capture._generated import generated_batches
from netwright.exporter._capture._source import Source
from netwright.exporter._schemes import _weights
from netwright.exporter._schemes._cost import model_time
from netwright.exporter._schemes._scheme import Format, Plan, Scheme
from netwright.exporter._schemes._target import Target
from netwright.exporter._schemes._weights import Weight
from netwright.exporter._schemes._workload import Workload
from netwright.exporter._search._calibration import gather, measure_coverage
from netwright.exporter._search._candidates import Candidates
from netwright.exporter._search._evaluator import Evaluator, Progress
from netwright.exporter._search._knapsack import OBJECTIVES, Size
from netwright.exporter._search._metrics import Batch, Metric
from netwright.exporter._search._search import Search
from netwright.exporter._search._sensitivity import Prober
from netwright.exporter._search._variety import with_other_tokens

WIDTHS = (16, 8, 7, 6, 5, 4, 3, 2)
_TABLE_BYTES = 8192  # at most, for what unpacks codes; no weight's own size counts it
_PATIENCE = 30  # modelled seconds, for what only the report shows
_FEEDING = 1e-9  # seconds for each byte of weights that a probe hands to ONNX Runtime


@dataclass(frozen=True)
class Goal:
    target: Target
    max_error: float | None = None
    bits: int | None = None
    optimize: str = "size"
    metric: Metric = field(default_factory=Metric)
    exclude: Sequence[str] = ()

    @property
    def is_lossy(self) -> bool:
        return self.bits is not None or self.max_error is not None


@dataclass
class Proposal:
    """Plans, best first. With a budget, each met it on samples that no quantiser saw."""

    goal: Goal
    lossless: ir.Model
    candidates: Candidates
    objective: Size
    evaluator: Evaluator | None
    is_estimate: bool  # the evaluator's inputs were generated
    kept_exact: dict[str, str]  # why, by name
    notes: list[str]
    doubts: list[str]  # notes on what the samples could not show; these are warnings too
    plans: list[Plan] = field(default_factory=list)
    rivals: list[Plan] = field(default_factory=list)  # fixed widths, whose files may be smaller
    tried: list[tuple[Plan, float]] = field(default_factory=list)
    errors: dict[tuple[Weight, Format], float] = field(default_factory=dict)  # they add up


def propose(
    source: Source, kinds: Sequence[type[Scheme]], goal: Goal, progress: Progress
) -> Proposal:
    return _Planner(source, kinds, goal, progress).proposal


def unmet(budget: float, best: float, cause: str) -> ExportError:
    return ExportError(
        f"max_error {budget:g} cannot be met: the best error reached is {best:.3g}, and {cause}. "
        "Nothing was written. Raise max_error, or check the metric."
    )


class _Planner:
    def __init__(
        self, source: Source, kinds: Sequence[type[Scheme]], goal: Goal, progress: Progress
    ) -> None:
        self.source = source
        self.goal = goal
        self.progress = progress
        self.notes = list(source.notes)
        self.doubts: list[str] = []
        model = copy_model(source.model)
        excluded = _weights.matching(goal.exclude, [*map(name_of, constants(all_graphs(model)))])
        merged = _lossless.shrink(model)
        excluded |= {kept for name, kept in merged.items() if name in excluded}
        lossless = copy_model(model)
        for kind in kinds if goal.is_lossy else ():
            kind.prepare(model)
        self.model = model
        weights, kept_exact = _weights.find(model, excluded)
        evaluator, is_estimate = self._evaluator()
        self.samples = None if is_estimate else evaluator
        is_enough = self.samples is not None and (
            self.samples.split.validation
            or source.others
            or any(kind.requires_samples for kind in kinds)
        )
        workload = Workload(
            model, lambda: _typical(source, evaluator), bool(is_enough), goal.target
        )
        self.schemes = [kind(workload) for kind in kinds]
        self.weights = weights
        self.candidates = Candidates(model, weights, self.schemes)
        self.objective = OBJECTIVES[goal.optimize if goal.is_lossy else "size"](
            weights, self.schemes, workload
        )
        self.workload = workload
        self.proposal = Proposal(
            goal,
            lossless,
            self.candidates,
            self.objective,
            evaluator,
            is_estimate,
            kept_exact,
            self.notes,
            self.doubts,
        )
        if goal.max_error is not None:
            self._within(goal.max_error)
        elif goal.bits is not None:
            self._at(goal.bits)
        self.notes += [note for scheme in self.schemes for note in scheme.notes(weights)]
        self.candidates.release()

    def _evaluator(self) -> tuple[Evaluator | None, bool]:
        source = self.source
        goal = self.goal
        if source.batches:
            evaluator = Evaluator(source.reference, source.batches, goal.metric, self.progress)
            if not goal.is_lossy:
                return evaluator, False
            if not evaluator.is_blind:
                if blank := _listed(sorted(evaluator.blank_outputs)):
                    self.doubts.append(f"{blank} is empty or NaN on every sample, so not measured")
                return evaluator, False
            self.doubts.append("the samples measure nothing: every output is empty or NaN")
        # A caller that has a metric of its own knows that generated inputs would not suit it.
        if goal.bits is None or (not source.batches and type(goal.metric) is not Metric):
            return None, False
        try:
            batches = generated_batches(source)
            evaluator = Evaluator(source.reference, batches, Metric(), self.progress)
            if not evaluator.is_blind:
                return evaluator, True
            cause = "the outputs are empty or NaN"
        except NetwrightError as error:
            cause = str(error).removeprefix("the model fails on the samples. ").rstrip(". ")
        self.notes.append(
            f"the error was not estimated, since generated inputs do not suit the model ({cause}). "
            "Give samples, or the inputs' shapes"
        )
        return None, False

    def _usable(self, formats: Mapping[Weight, Sequence[Format]]) -> list[Scheme]:
        """Return the schemes, without those on offer whose opset the model cannot have."""
        usable = list(self.schemes)
        for scheme in dict.fromkeys(f.scheme for own in formats.values() for f in own):
            if scheme.opset <= opset_of(self.model):
                continue
            obstacle = "opset is given" if self.source.is_opset_fixed else None
            if obstacle := obstacle or self.candidates.obstacle(scheme):
                self.notes.append(f"some formats need opset {scheme.opset}, but {obstacle}")
                usable.remove(scheme)
        return usable

    def _fixed(self, bits: int) -> Plan:
        plan = {}
        for weight in self.weights:
            offers = (scheme.fixed(weight, bits) for scheme in self.schemes)
            format = next(filter(None, offers), None)
            if format and format.scheme.size(weight, format) < weight.tensor.nbytes:
                plan[weight] = format
        return plan

    def _at(self, bits: int) -> None:
        self.schemes = self._usable({w: [f] for w, f in self._fixed(bits).items()})
        plan = self._fixed(bits)
        self._calibrate({weight: [format] for weight, format in plan.items()})
        for number, (weight, format) in enumerate(plan.items()):
            self.progress("quantising", number, len(plan))
            self.candidates.quantised(weight, format)
        self.proposal.plans = [plan]
        self._explain(f"{bits} bits would not make it smaller, or do not fit its layer")
        if not plan:
            self.notes.append("no weight gains by quantisation, so the export is lossless")
        elif self.samples is not None:
            self._share_out(plan, self.samples)

    def _share_out(self, plan: Plan, evaluator: Evaluator) -> None:
        """Measure each weight's part of the error on one batch, for the report, if it is quick."""
        run = model_time(self.workload) + _FEEDING * self.objective.size({})
        if not (is_quick := len(plan) * run <= _PATIENCE):
            self.notes.append(
                "each weight's part of the error was not measured, since that takes a run for "
                "each. `netwright diff` shows where the error grows"
            )
        prober = Prober(self.candidates, evaluator, 1)
        effects = {}
        for number, (weight, format) in enumerate(plan.items()):
            # Whether the samples reach a branch is worth a run in any case.
            if is_quick or any(use.node.graph is not self.model.graph for use in weight.uses):
                self.progress("measuring each layer's error", number, len(plan))
                effects[weight] = prober.effect(weight, format)
        if is_quick:
            guide = int(evaluator.metric.guides(len(evaluator.floats), 1)[0])
            self.proposal.errors = {(w, plan[w]): float(e[guide]) for w, e in effects.items()}
        silent = {w: plan[w] for w, effect in effects.items() if prober.is_nothing(effect)}
        if silent and len(silent) < len(plan) and prober.are_unreached(silent):
            self._note_unreached(silent)

    def _note_unreached(self, weights: Iterable[Weight]) -> None:
        if names := _listed([weight.name for weight in dict.fromkeys(weights)]):
            self.notes.append(f"the samples never reach {names}, so the error leaves that out")

    def _within(self, budget: float) -> None:
        if (evaluator := self.samples) is None:
            self.notes.append("no error could be measured, so the export is lossless")
            return
        if evaluator.metric.keeps_outputs:  # only a user's function can fault the original
            seed_random(seeded := copy_model(self.source.model))
            part = evaluator.unseen[-1]
            if (floor := evaluator.trial(lambda: Session(seeded).run, [part]).error(part)) > budget:
                raise unmet(budget, floor, "the original has that error against itself")
        if not budget and evaluator.floats and type(evaluator.metric) is Metric:
            self._explain("a distance of 0 allows no quantisation")
            return
        formats = {
            w: [f for s in self.schemes for f in s.formats(w) if self.objective.gains(w, f)]
            for w in self.weights
        }
        self.schemes = self._usable(formats)
        formats = {w: [f for f in own if f.scheme in self.schemes] for w, own in formats.items()}
        self._calibrate(formats)
        search = Search(self.candidates, formats, self.objective, evaluator, budget, self.progress)
        proposal = self.proposal
        proposal.plans = search.plans() if budget else []
        if self.goal.optimize == "size":
            proposal.rivals = self._rivals(search, budget)
        proposal.tried = search.tried
        proposal.errors = {
            (weight, format): error
            for plan in (*proposal.plans, *proposal.rivals)
            for weight, format in plan.items()
            if (error := search.predicted(weight, format)) is not None
        }
        if proposal.plans and not proposal.errors:
            self._share_out(proposal.plans[0], evaluator)
        self._explain("it is too sensitive for the budget, for what it would gain")
        for weight in (weight for weight, own in formats.items() if not own):
            proposal.kept_exact[weight.name] = f"no format gains {self.goal.optimize} there"
        for weight in search.protected:
            proposal.kept_exact[weight.name] = "quantising it changes an output's shape"
        self._note_unreached(search.unreached)
        self.doubts += evaluator.metric.doubts(budget)
        unseen = [evaluator.expected[index]() for part in evaluator.unseen for index in part]
        self.notes += evaluator.metric.remarks(unseen, budget)

    def _rivals(self, search: Search, budget: float) -> list[Plan]:
        """Return the fixed widths that meet the budget, and may be smaller than the best plan."""
        best = next(iter(self.proposal.plans), {})
        limit = self.objective.size(best) + _TABLE_BYTES + 200 * len(self.weights)
        found: list[Plan] = []
        for bits in WIDTHS:
            plan = self._fixed(bits)
            if not plan or plan in found or self.objective.size(plan) > limit:
                continue
            if any(plan[w].bits < search.least_bits for w in search.unreached if w in plan):
                break
            self.progress("trying fixed widths", 0, 1)
            if search.error(plan, as_measured=not budget and bits == 16) > budget:
                break
            found.append(plan)
        return found

    def _explain(self, why: str) -> None:
        """Give the reason for each weight that the final plan leaves out."""
        self.proposal.kept_exact |= {weight.name: why for weight in self.weights}

    def _calibrate(self, formats: Mapping[Weight, Sequence[Format]]) -> None:
        if (evaluator := self.proposal.evaluator) is None:
            return
        measure_coverage(self.model, self.weights, evaluator.batches)
        if self.samples is None:
            self._check_generated_ids(formats)
            return
        if not evaluator.split.validation:
            result = (
                "the error is measured on the batch that calibrated, and may be higher on others"
                if self.workload.is_calibrated
                else "quantisation was not tuned"
            )
            self.notes.append(f"one batch is too few to hold any out, so {result}")
        elif not evaluator.split.held_out:
            self.notes.append("no batch was held out, which takes five or more")
        if not self.workload.is_calibrated:
            return
        needs = {
            weight: [
                statistic
                for scheme in dict.fromkeys(format.scheme for format in own)
                for statistic in scheme.needs(weight, [f for f in own if f.scheme is scheme])
            ]
            for weight, own in formats.items()
        }
        batches = [evaluator.batches[index] for index in evaluator.split.calibration]
        batches += self._others(evaluator, batches)
        skipped = gather(self.model, needs, batches, self.progress)
        for why in dict.fromkeys(skipped.values()):
            names = _listed([weight.name for weight, own in skipped.items() if own == why])
            self.notes.append(f"the samples did not fully tune {names}: {why}")

    def _others(self, evaluator: Evaluator, calibration: list[Batch]) -> list[Batch]:
        """Return inputs unlike the samples to calibrate on, and have more of them validate."""
        is_checked = evaluator.metric.allowance and self.goal.max_error is not None
        if others := list(self.source.others):
            if is_checked:
                evaluator.add_others(others[::4])
                del others[::4]
            return others
        unseen = [evaluator.batches[index] for part in evaluator.unseen for index in part]
        for kind in with_other_tokens(self.weights, unseen, 16) if is_checked else ():
            evaluator.add_others(kind)
        kinds = with_other_tokens(self.weights, calibration, 32)
        return evaluator.accepted([batch for kind in kinds for batch in kind])

    def _check_generated_ids(self, formats: Mapping[Weight, Sequence[Format]]) -> None:
        few = [w.name for w in formats if w.rows > 8 and (w.coverage or 1) * w.rows < 2.5]
        for weight in self.weights:
            weight.coverage = None  # the report speaks of the user's samples
        if few:
            self.proposal.evaluator = None
            self.notes.append(
                f"the error was not estimated, since generated ids read only a row or two of "
                f"{_listed(few)}. Give samples"
            )


def _typical(source: Source, evaluator: Evaluator | None) -> Batch | None:
    """Return the batch whose time counts: the given one, or else that of the median size."""
    if source.timed is not None:
        return source.timed
    try:
        batches = source.batches or (evaluator.batches if evaluator else generated_batches(source))
    except NetwrightError:
        return None
    by_size = sorted(batches, key=lambda batch: sum(getattr(a, "size", 0) for a in batch.values()))
    return by_size[len(by_size) // 2]


def _listed(names: Sequence[str]) -> str:
    more = f" and {count_text(len(names) - 3, 'other')}" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more
