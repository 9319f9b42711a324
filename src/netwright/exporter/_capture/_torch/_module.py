"""Capture a PyTorch module as a net that gives the module's outputs, or refuse.

Each path that the module takes at some sizes is traced, and the net is compared with the module on
every sample and at other sizes. The module, and torch's RNG state, are left as they were.
"""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from netwright._onnx.walk import ancestors
from netwright._private.torch.modules import unwrapped
from netwright.errors import ArgumentError, ExportError, NetwrightError
from netwright.exporter._capture._torch import _script, _state, _trace
from netwright.exporter._capture._torch._call import FlatCall, choose_names
from netwright.exporter._capture._torch._compare import compare, difference, expected
from netwright.exporter._capture._torch._counters import refuse_counters
from netwright.exporter._capture._torch._evaluation import evaluating
from netwright.exporter._capture._torch._sizes import _axes
from netwright.exporter._capture._torch._sizes._axes import Batch
from netwright.exporter._capture._torch._sizes._paths import Matters, Paths
from netwright.graph import Net


def capture_module(
    module: nn.Module,
    samples: Sequence[object],
    *,
    opset: int | None,
    outputs: Sequence[str] | None,
    dynamic_shapes: object,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    matters: Matters | None = None,
) -> tuple[ir.Model, list[dict[str, Any]], list[str]]:
    """Return the module in eval mode as a model, the samples as its feeds, and notes.

    The model has every output. `outputs` are those that the caller will keep, if not all.
    """
    if not samples:
        raise ArgumentError(
            "a PyTorch module is exported by running it. Pass samples=[batch], where a batch is "
            "a tuple or dict of the arguments of its forward."
        )
    _trace.check_opset(opset)
    module = unwrapped(module)
    call = FlatCall(module, _script.signature(module), samples[0], input_names)
    batches = [call.tensors(batch, f"samples[{index}]") for index, batch in enumerate(samples)]
    axes = _axes.dynamic_axes(call.input_names, batches, dynamic_shapes)
    notes = []
    if any(getattr(layer, "use_nested_tensor", False) for layer in module.modules()):
        notes.append(
            "at padded positions, the file gives what nn.TransformerEncoder gives with gradients "
            "on; under no_grad it may write zeros there"
        )
    if any(weight.dtype == torch.bfloat16 for weight in module.parameters()):
        notes.append("the file computes the bfloat16 weights in float32, as module.float() does")
    with evaluating(call), _state.preserving(call):
        names = choose_names(output_names, _warmed_up(call, batches), "output_names")
        if both := set(names) & set(call.input_names):
            raise ArgumentError(f"{sorted(both)} name an input and an output. Pass output_names.")
        if dynamic_shapes is None:
            takes = partial(_state.takes, call)
            axes = _axes.with_batch_axes(axes, call.input_names, batches, takes)
        opset = opset or _trace.OLDEST_OPSET
        tracer = _script.ScriptTracer(call, call.input_names, names, axes, opset)
        paths = Paths(tracer, batches, matters)
        cautions = [*_label_notes(paths.first.model, outputs or names), *paths.gaps]
        model = paths.joined(outputs or names)
        cautions += compare(model, call, batches, paths.probes())
    for caution in cautions:
        warnings.warn(caution, stacklevel=2)
    return Net(model).ir, list(map(call.feeds, batches)), notes + call.notes + cautions


def _warmed_up(call: FlatCall, batches: Sequence[Batch]) -> list[str]:
    """Fill the module's caches, such as a table of positions, and return its outputs' names.

    If that changes what a later call returns, the module has state, and is refused.
    """
    later = [tensor / 2 if tensor.is_floating_point() else tensor for tensor in batches[0]]
    longest = max(range(len(batches)), key=lambda n: [tensor.shape[1:] for tensor in batches[n]])
    with torch.random.fork_rng([]):
        cold = expected(call, later)
    with torch.random.fork_rng([]):
        for number in sorted({0, longest}):
            names = _output_names(call, batches[number], f"samples[{number}]")
        refuse_counters(call, batches[0])
    warm = expected(call, later)
    if cold is not None and warm is not None and any(map(difference, cold, warm)):
        raise _state.stateful("its outputs depend on earlier calls")
    return names


def _output_names(call: FlatCall, batch: Batch, where: str) -> list[str]:
    try:
        names = list(call.arrays(batch))
    except NetwrightError:
        raise
    except Exception as error:
        raise ExportError(
            f"the module fails on {where}: {type(error).__name__}: {error}\n"
            "Give batches that its forward takes."
        ) from error
    if not names:
        raise ExportError("the module returns no tensor. Return its results from forward.")
    return names


def _label_notes(model: ir.Model, kept: Sequence[str]) -> Iterator[str]:
    """Name the inputs that are there for a loss: a collator's batches hold them."""
    outputs = [value for value in model.graph.outputs if value.name in kept]
    losses = [v for v in outputs if "loss" in str(v.name) or (v.shape is not None and not v.shape)]
    if not losses or len(losses) == len(outputs):
        return
    for_loss = ancestors(losses)
    needed = ancestors(value for value in outputs if value not in losses)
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
