"""Write the best plan whose file meets the budget, and report what was measured on that file."""

import math
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from netwright._onnx import storage
from netwright._onnx.agreement import tolerance
from netwright._onnx.passes import seed_random
from netwright._onnx.runtime import Session
from netwright._onnx.tensors import constants, dtype_name
from netwright._onnx.walk import all_graphs, name_of, opset_of
from netwright._wording import size_text
from netwright.errors import ExportError, GraphError
from netwright.exporter._schemes._scheme import Description, Plan, Quantised
from netwright.exporter._schemes._weights import Weight
from netwright.exporter._search._evaluator import Progress, Trial
from netwright.exporter._search._propose import Proposal, unmet
from netwright.exporter._write._destination import Destination, Staged
from netwright.exporter._write._measure import costs, gzipped_size
from netwright.exporter._write._report import Report, TensorReport

_UNOPTIMISED_SLACK = 1.1  # without its fusions, as in a browser, a runtime may compute otherwise
_HELD_OUT_SLACK = 1.2  # they are few, so their error is noisy
# WebAssembly's heap for each byte, fitted to the most that onnxruntime-web took: of the file, of
# the weights that are dequantised at load, and of the largest of those, whose steps add up.
_HEAP = 3.2, 2.0, 5.5
_STAGE = "checking the file"
_NOISE = 1.05
_NOTICEABLY_SLOWER = 1.5  # where speed was not asked for


@dataclass
class _File:
    plan: Plan
    chosen: Mapping[Weight, Quantised]
    staged: Staged
    trial: Trial | None = None


def write(proposal: Proposal, destination: Destination, progress: Progress) -> Report:
    with tempfile.TemporaryDirectory(prefix="netwright-", ignore_cleanup_errors=True) as folder:
        writer = _Writer(proposal, destination, progress, Path(folder))
        file = writer.best()
        writer.check_memory(file)
        report = writer.report(file)
        file.staged.commit()
    return report


class _Writer:
    def __init__(
        self, proposal: Proposal, destination: Destination, progress: Progress, folder: Path
    ):
        self.proposal = proposal
        self.destination = destination
        self.progress = progress
        self.folder = folder
        self.evaluator = proposal.evaluator
        self.notes = proposal.notes
        self._least = math.inf
        self._has_peeked = False  # whether the held-out samples have rejected a file

    def best(self) -> _File:
        proposal = self.proposal
        budget = self.proposal.goal.max_error
        if budget is None or self.evaluator is None:
            file = self._staged(next(iter(proposal.plans), {}))
            if proposal.goal.optimize == "speed" and self._has_grown(file):
                self.notes.append("quantising would make the file larger, so this one is lossless")
                file = self._staged({})
            return self._sound(file)
        files = map(self._staged, [*proposal.plans, {}])
        best = next((file for file in files if self._meets(file, budget)), None)
        for rival in sorted(map(self._staged, proposal.rivals), key=lambda f: f.staged.size):
            if (not best or rival.staged.size < best.staged.size) and self._meets(rival, budget):
                best = rival
        if best is None:
            raise unmet(budget, self._least, "even a lossless file measures that")
        if not best.plan and proposal.candidates.weights:
            gain = "faster" if proposal.goal.optimize == "speed" else "smaller"
            self.notes.append(f"no {gain} file is sure to meet the budget, so this one is lossless")
        return best

    def _staged(self, plan: Plan) -> _File:
        self.progress(_STAGE, 0, 1)
        chosen = self.proposal.candidates.chosen(plan)
        folder = tempfile.mkdtemp(dir=self.folder)
        return _File(plan, chosen, self.destination.stage(self.proposal, chosen, Path(folder)))

    def _loadable(self, file: _File) -> ir.Model | Path:
        if self.evaluator is None or not self.evaluator.is_random:
            return file.staged.mapped or file.staged.file
        seed_random(model := storage.read(file.staged.file))
        return model

    def _measured(self, file: _File) -> _File:
        """Load the file, and measure it if there are samples."""
        loadable = self._loadable(file)
        try:
            if (evaluator := self.evaluator) is None:
                Session(loadable)
            else:
                file.trial = evaluator.trial(lambda: Session(loadable).run, evaluator.parts, _STAGE)
        except GraphError as error:
            raise ExportError(f"nothing was written. {error}") from None
        return file

    def _sound(self, file: _File) -> _File:
        """Measure a file that has no budget, and keep exact the weights that would break it."""
        trial = self._measured(file).trial
        if self.evaluator is None or trial is None:
            return file
        distance = max(trial.distances(self.evaluator.all).values())
        source = self.destination.source
        if not file.plan and source.original and distance > tolerance(source.original):
            raise ExportError(
                f"in opset {opset_of(source.model)} the outputs would change by {distance:.3g} "
                "(relative), so nothing was written. Choose another opset, or leave it out."
            )
        if distance < math.inf or not (fault := self._fault(file)):
            return file
        if lossless_fault := self._fault(self._staged({})):
            raise ExportError(
                f"even a lossless file {lossless_fault} on the samples, where the source does not, "
                "so nothing was written. Check the source in ONNX Runtime."
            )
        plan = self._sound_part(file.plan, {})
        broken = [weight.name for weight in file.plan if weight not in plan]
        self.proposal.kept_exact |= dict.fromkeys(broken, f"if it is quantised, the file {fault}")
        self.notes.append(f"{broken} stayed exact, since otherwise the file {fault}")
        return self._measured(self._staged(plan))

    def _sound_part(self, plan: Plan, sound: Plan) -> Plan:
        """Return `sound` with all of `plan` that can join it and not break the file."""
        if not self._fault(self._staged({**sound, **plan})):
            return {**sound, **plan}
        items = list(plan.items())
        middle = len(items) // 2
        for half in (items[:middle], items[middle:]) if middle else ():
            sound = self._sound_part(dict(half), sound)
        return sound

    def _fault(self, file: _File) -> str | None:
        assert self.evaluator is not None
        return self.evaluator.fault(lambda: Session(self._loadable(file)).run)

    def _has_grown(self, file: _File) -> bool:
        return bool(file.plan) and file.staged.size >= self.destination.source.size

    def _meets(self, file: _File, budget: float) -> bool:
        if self._has_grown(file):
            return False
        evaluator = self.evaluator
        trial = self._measured(file).trial
        assert evaluator is not None
        assert trial is not None
        seen = [index for part in evaluator.seen for index in part]
        error = max(trial.worst(seen), trial.worst(evaluator.unseen[-1]))
        if error <= budget and (held_out := evaluator.split.held_out):
            error = max(trial.worst(evaluator.all), trial.worst(held_out) / _HELD_OUT_SLACK)
            self._has_peeked |= error > budget
        self._least = min(self._least, error)
        if error > budget or all(f.scheme.stand_in_is_exact for f in file.plan.values()):
            return error <= budget
        loadable = self._loadable(file)
        part = evaluator.unseen[-1]
        plain = evaluator.trial(lambda: Session(loadable, optimise=False).run, [part])
        return plain.worst(part) <= _UNOPTIMISED_SLACK * budget

    def check_memory(self, file: _File) -> None:
        """Refuse a file that cannot load where it is to run."""
        goal = self.proposal.goal
        growth = [f.scheme.memory(w, f) - f.scheme.size(w, f) for w, f in file.plan.items()]
        needed = np.dot(_HEAP, [file.staged.size, sum(growth), max(growth, default=0)])
        if goal.target.memory and needed > goal.target.memory:
            is_best = goal.optimize == "speed"
            remedy = (
                "Raise max_error" if is_best else 'Pass optimize="speed", whose weights stay small'
            )
            raise ExportError(
                f"loading this file takes about {size_text(needed)}, and the target "
                f"{goal.target.name!r} has {size_text(goal.target.memory)}. Nothing was written. "
                f"{remedy}, or export a smaller model."
            )

    def report(self, file: _File) -> Report:
        proposal = self.proposal
        goal = self.proposal.goal
        source = self.destination.source
        self.notes += [note for quantised in file.chosen.values() for note in quantised.notes()]
        opset = max((format.scheme.opset for format in file.plan.values()), default=0)
        if opset > opset_of(source.model):
            self.notes.append(f"the opset rose from {opset_of(source.model)} to {opset}")
        rest = file.staged.size - proposal.objective.size(file.plan)
        quantised = {weight.name for weight in file.plan}
        sizes = {name_of(v): t.nbytes for v, t in constants(all_graphs(proposal.lossless)).items()}
        exact = sorted(proposal.kept_exact.keys() - quantised, key=lambda n: (-sizes.get(n, 0), n))
        report = Report(
            path=str(self.destination.path),
            size=file.staged.size,
            original_size=source.size,
            max_error=goal.max_error,
            optimize=goal.optimize,
            target=goal.target.name,
            gzipped_size=gzipped_size(file.staged.file) if goal.target.is_downloaded else None,
            tensors=self._tensors(file),
            kept_exact={name: proposal.kept_exact[name] for name in exact if goal.is_lossy},
            operators=file.staged.operators,
            trials=[(rest + proposal.objective.size(p), error) for p, error in proposal.tried],
        )
        report = report if file.trial is None else self._with_errors(report, file, file.trial)
        return replace(report, notes=[*proposal.doubts, *self.notes])

    def _tensors(self, file: _File) -> list[TensorReport]:
        errors = {w: self.proposal.errors.get((w, f), 0.0) for w, f in file.plan.items()}
        total = sum(errors.values())
        found = []
        for weight in self.proposal.candidates.weights:
            name = dtype_name(weight.tensor)
            quantised = file.chosen.get(weight)
            how = (
                quantised.describe() if quantised else Description(name, weight.tensor.nbytes, name)
            )
            found.append(
                TensorReport(
                    name=weight.name,
                    shape=tuple(weight.tensor.shape.numpy()),
                    bits=quantised.format.bits if quantised else weight.tensor.dtype.bitwidth,
                    block=(quantised.format.block or None) if quantised else None,
                    precision=how.precision,
                    size=how.size,
                    coverage=weight.coverage,
                    computes_in=how.computes_in,
                    error_share=errors.get(weight, 0.0) / total if 0 < total < math.inf else None,
                )
            )
        return found

    def _with_errors(self, report: Report, file: _File, trial: Trial) -> Report:
        evaluator = self.evaluator
        assert evaluator is not None
        error = trial.error(evaluator.all)
        distances = trial.distances(evaluator.all)
        if evaluator.is_random:
            self.notes.append("random operators were seeded for measuring, not in the file")
        if evaluator.floats and not any(distances.values()) and _has_changed(file):
            inputs = "generated inputs" if self.proposal.is_estimate else "samples"
            self.proposal.doubts.append(f"the {inputs} measure nothing: no output changed at all")
        elif self.proposal.is_estimate:
            report = replace(report, estimated_error=error, output_errors=distances)
        else:
            part = evaluator.split.held_out if file.plan and not self._has_peeked else []
            held_out = trial.error(part) if part else None
            if self._has_peeked:
                self.notes.append("the held-out samples rejected a file, so none is held out now")
            report = replace(report, error=error, held_out_error=held_out, output_errors=distances)
            report = replace(report, metric=evaluator.metric.name)
        if error == math.inf:
            self.notes.append("an output changed its shape; try max_error")
            return report
        return self._with_costs(report, file, evaluator.batches[0])

    def _with_costs(self, report: Report, file: _File, batch: Mapping[str, object]) -> Report:
        self.progress("timing the file", 0, 1)
        source = self.destination.source
        objective = self.proposal.objective
        if (original := source.file) is None:
            original = self.folder / "old.onnx"
            storage.write(source.reference, original, is_scratch=True)
        batch = source.timed or next(iter(source.batches), batch)
        is_timed = (modelled := objective.time(file.plan)) is not None
        batch = (is_timed and objective.workload.batch()) or batch
        found = costs(file.staged.file, original, batch, file.staged.mapped)
        new = found.latency
        old = found.original_latency
        if file.plan and new > (1 if is_timed else _NOTICEABLY_SLOWER) * old:
            doubt = ", which may be noise" if new < _NOISE * old else ""
            self.notes.append(
                f"on this machine it is slower than the original: {new / old:.2f}x{doubt}"
            )
        times: list[tuple[float, float]] = []
        if modelled is not None:
            # The cost model is scaled to pass through the two measured times.
            saved = (objective.time({}) or 0) - modelled
            scale = (old - new) / saved if saved > 0 and old > new else 1.0
            for plan, error in self.proposal.tried:
                times.append(
                    (max(0, new + scale * ((objective.time(plan) or 0) - modelled)), error)
                )
        return replace(report, **found._asdict(), timed_trials=times)


def _has_changed(file: _File) -> bool:
    """Say whether any weight has other values than it had."""
    return any(
        (array := quantised.stand_in()) is None or not np.array_equal(array, weight.tensor.numpy())
        for weight, quantised in file.chosen.items()
    )
