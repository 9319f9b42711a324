"""Capture a PyTorch module as a net that gives the module's outputs, or refuse.

Tracing follows one path through Python code, so the net is compared with the module on every
sample and at other sizes, 1 among them. The module, and torch's RNG state, are left as they were.
"""

import warnings
from collections.abc import Iterator, Sequence

import onnx_ir as ir
import torch
from torch import Tensor, nn

from netwright._onnx.walk import ancestors
from netwright.errors import ArgumentError, ExportError, NetwrightError
from netwright.exporter._capture._torch import _axes, _script, _trace
from netwright.exporter._capture._torch._call import FlatCall, choose_names
from netwright.exporter._capture._torch._captured import Captured
from netwright.exporter._capture._torch._compare import Comparison, Mismatch, difference, expected
from netwright.exporter._capture._torch._evaluation import evaluating, fast_attention
from netwright.exporter._capture._torch._size_one import branched
from netwright.graph import Net

_OLDEST_OPSET = 18  # torch writes no older one, and converts down only by luck

Batch = Sequence[Tensor]


def capture(
    module: nn.Module,
    samples: Sequence[object],
    dynamic_shapes: object,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    opset: int | None,
    outputs: Sequence[str] | None,
) -> Captured:
    if not samples:
        raise ArgumentError(
            "a PyTorch module is exported by running it. Pass samples=[batch], where a batch is "
            "a tuple or dict of the arguments of its forward."
        )
    if opset is not None and not _OLDEST_OPSET <= opset <= torch.onnx._constants.ONNX_MAX_OPSET:
        raise ArgumentError(
            f"opset is {opset}, but PyTorch writes opsets {_OLDEST_OPSET} to "
            f"{torch.onnx._constants.ONNX_MAX_OPSET}. Choose one of those."
        )
    module = unwrapped(module)
    call = FlatCall(module, _script.signature(module), samples[0], input_names)
    batches = [call.tensors(batch, f"samples[{index}]") for index, batch in enumerate(samples)]
    axes = _axes.dynamic_axes(call.input_names, batches, dynamic_shapes)
    notes = []
    if any(weight.dtype == torch.bfloat16 for weight in module.parameters()):
        notes.append("the file computes the bfloat16 weights in float32, as module.float() does")
    with evaluating(call):
        names = choose_names(output_names, _output_names(call, batches[0]), "output_names")
        if both := set(names) & set(call.input_names):
            raise ArgumentError(f"{sorted(both)} name an input and an output. Pass output_names.")
        if dynamic_shapes is None:
            axes = _axes.with_batch_axes(axes, batches, lambda b: expected(call, b) is not None)
        longest = max(batches, key=lambda batch: [tensor.shape[1:] for tensor in batch])
        if longest is not batches[0]:
            expected(call, longest)  # so that a cached table, as of positions, covers every sample
        tracer = _Tracer(call, names, opset or _OLDEST_OPSET)
        model = tracer.checked(batches, axes)
        notes += [*call.notes, *_fast_path_notes(call, batches)]
    cautions = [*tracer.cautions, *_label_notes(model, outputs or names)]
    for caution in cautions:
        warnings.warn(caution, stacklevel=2)
    return Captured(Net(model), [call.feeds(batch) for batch in batches], notes + cautions)


def unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(module.module)
    if isinstance(module, torch._dynamo.OptimizedModule):
        return unwrapped(module._orig_mod)
    return module


def _output_names(call: FlatCall, batch: Batch) -> list[str]:
    try:
        names = list(call.arrays(batch))
    except NetwrightError:
        raise
    except Exception as error:
        raise ExportError(
            f"the module fails on samples[0]: {type(error).__name__}: {error}\n"
            "Give batches that its forward takes."
        ) from error
    if not names:
        raise ExportError("the module returns no tensor. Return its results from forward.")
    return names


class _Tracer:
    def __init__(self, call: FlatCall, output_names: Sequence[str], opset: int) -> None:
        self._call, self._output_names, self._opset = call, output_names, opset
        self.cautions: list[str] = []

    def checked(self, batches: Sequence[Batch], axes: Sequence[_axes.Axis]) -> ir.Model:
        """Return a graph that agrees with the module on the batches and around them."""
        example = _axes.traceable(batches, axes)
        model, bounds = self._trace(example, axes)
        for axis, (lower, upper) in bounds.items():
            if axis.required and lower == upper:
                raise _axes.fixed_size(self._call.input_names[axis.input], axis, int(lower))
        comparison = Comparison(model, self._call)
        self._require(comparison, example)
        for group, probes in _axes.probes(example, bounds):
            single = probes.pop(1, None)
            limit = min(bounds[axis].upper for axis in group)
            taken = [self._require(comparison, batch, n > limit) for n, batch in probes.items()]
            axis = group[0]
            sizes = {batch[axis.input].shape[axis.number] for batch in (*batches, example)}
            if axis.required and len(sizes) == 1 and not any(taken):
                raise _axes.fixed_size(self._call.input_names[axis.input], axis, sizes.pop())
            if single is None or (wanted := expected(self._call, single)) is None:
                continue
            if (mismatch := comparison.mismatch(single, wanted)) is None:
                continue
            others = [axis for axis in axes if axis not in group]
            if mismatch.only_rank or (special := self._at_size_one(single, others)) is None:
                self._caution(mismatch)
            else:
                model = branched(model, special, group)
                comparison = Comparison(model, self._call)
        for batch in batches:
            self._require(comparison, batch)
        return model

    def _at_size_one(self, batch: Batch, axes: Sequence[_axes.Axis]) -> ir.Model | None:
        try:
            return self.checked([batch], [axis._replace(required=False) for axis in axes])
        except ExportError:
            return None

    def _trace(self, example: Batch, axes: Sequence[_axes.Axis]) -> _trace.Traced:
        module, named = self._call.module, dict(zip(self._call.input_names, example, strict=True))
        if not isinstance(module, torch.jit.ScriptModule):
            try:
                traceable = self._call.traceable(self._opset)
                return _trace.trace(traceable, named, axes, self._output_names, self._opset)
            except ExportError:
                if not any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
                    raise
        return _script.trace(self._call, named, axes, self._output_names, self._opset)

    def _require(self, comparison: Comparison, batch: Batch, may_raise: bool = False) -> bool:
        """Refuse a graph that differs from the module. Say whether the module takes the batch.

        Past the size of a table that the module would grow, it is enough that the graph raises.
        """
        if (wanted := expected(self._call, batch)) is None:
            return False
        mismatch = comparison.mismatch(batch, wanted)
        if mismatch is None:
            return True
        if mismatch.only_rank or (may_raise and mismatch.raises):
            self._caution(mismatch)
            return True
        raise ExportError(
            f"the traced module {mismatch.text}. Its forward may branch on a size or change state "
            "between calls. Remove that, or give samples of one shape and pass dynamic_shapes={}."
        )

    def _caution(self, mismatch: Mismatch) -> None:
        caution = f"the module takes another path at some sizes, so the file {mismatch.text}"
        if caution not in self.cautions:
            self.cautions.append(caution)


def _fast_path_notes(call: FlatCall, batches: Sequence[Batch]) -> Iterator[str]:
    if not any(isinstance(layer, nn.TransformerEncoder) for layer in call.modules()):
        return
    for batch in batches:
        plain = call.arrays(batch).values()
        with fast_attention(enabled=True), _trace.quiet():
            fast = call.arrays(batch).values()
        if any(map(difference, plain, fast)):
            yield (
                "at padded positions, the file gives what nn.TransformerEncoder gives with "
                "gradients on; under no_grad it writes zeros there"
            )
            return


def _label_notes(model: ir.Model, kept: Sequence[str]) -> Iterator[str]:
    """Name the inputs that are there for a loss: a collator's batches hold them."""
    outputs = [value for value in model.graph.outputs if value.name in kept]
    losses = [v for v in outputs if "loss" in str(v.name) or (v.shape is not None and not v.shape)]
    if not losses or len(losses) == len(outputs):
        return
    for_loss, needed = ancestors(losses), ancestors(v for v in outputs if v not in losses)
    labels = [
        value.name
        for value in model.graph.inputs
        if value in for_loss and (value not in needed or "label" in str(value.name))
    ]
    if labels:
        yield (
            f"the samples hold labels, so the file needs {labels} as input and computes "
            f"{[value.name for value in losses]}; take them out of the batches to ship it without"
        )
