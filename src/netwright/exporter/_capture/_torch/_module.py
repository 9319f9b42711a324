"""Capture a PyTorch module as a net that gives the module's outputs, or refuse.

Tracing follows one path through Python code, so the net is compared with the module on other
batches and at other sizes. The module, and torch's generators, are left as they were.
"""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from netwright.errors import ArgumentError, ExportError, GraphError, NetwrightError
from netwright.exporter._capture._torch import _axes
from netwright.exporter._capture._torch._call import FlatCall, choose_names
from netwright.graph import Net

_OLDEST_OPSET = 18  # torch writes no older one, and converts down only by luck
_SAMPLES_COMPARED = 3


def capture(
    module: nn.Module,
    samples: Sequence[object],
    *,
    dynamic_shapes: Any = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset: int | None = None,
) -> tuple[Net, list[dict[str, np.ndarray]]]:
    """Return the module in eval mode as a net, and the samples as that net's feeds."""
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
    module = _unwrapped(module)
    if any(parameter.dtype == torch.bfloat16 for parameter in module.parameters()):
        raise ExportError(
            "the module has bfloat16 weights, which ONNX Runtime's CPU kernels do not take. "
            "Export module.float(); bits= or max_error= then makes the file small."
        )
    call = FlatCall(module, samples[0], input_names)
    batches = [call.tensors(batch, f"samples[{index}]") for index, batch in enumerate(samples)]
    axes = _axes.dynamic_axes(call.input_names, batches, dynamic_shapes)

    with _evaluating(call):
        names = choose_names(output_names, _output_names(call, batches[0]), "output_names")
        if both := set(names) & set(call.input_names):
            raise ArgumentError(f"{sorted(both)} name an input and an output. Pass output_names.")
        example = _axes.traceable(batches, axes)
        program = _trace(call, example, axes, names, opset or _OLDEST_OPSET)
        symbol_of = _axes.symbols(program.model, axes)
        ranges = {str(s): r for s, r in program.exported_program.range_constraints.items()}
        _axes.label_symbols(program.model, symbol_of)
        net = Net(_tidied(program))
        for batch in batches[:_SAMPLES_COMPARED]:
            _compare(net, call, batch)
        for group, probes in _axes.probes(example, symbol_of, ranges):
            compared = [_compare(net, call, batch) for batch in probes]
            axis = group[0]
            sizes = {batch[axis.input].shape[axis.number] for batch in (*batches, example)}
            if axis.required and len(sizes) == 1 and not any(compared):
                raise _axes.fixed_size(call.input_names[axis.input], axis, sizes.pop())
    return net, [_feeds(call, batch) for batch in batches]


def _unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(module.module)
    if isinstance(module, torch._dynamo.OptimizedModule):
        return _unwrapped(module._orig_mod)
    return module


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Run in eval mode on stand-ins for whatever a forward pass writes to."""
    with ExitStack() as undo:

        def substitute(layer: nn.Module, name: str, value: object) -> None:
            undo.callback(setattr, layer, name, getattr(layer, name))
            setattr(layer, name, value)

        undo.enter_context(torch.no_grad())
        devices = {parameter.device for parameter in module.parameters() if parameter.is_cuda}
        undo.enter_context(torch.random.fork_rng(list(devices), device_type="cuda"))
        for layer in module.modules():
            undo.callback(setattr, layer, "training", layer.training)
            for name, buffer in list(layer.named_buffers(recurse=False)):
                substitute(layer, name, buffer.clone())
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
                table = layer.weight.renorm(layer.norm_type, 0, layer.max_norm)
                substitute(layer, "weight", nn.Parameter(table))
                substitute(layer, "max_norm", None)
        module.eval()
        yield


def _output_names(call: FlatCall, batch: Sequence[Tensor]) -> list[str]:
    try:
        names = list(call.outputs([tensor.clone() for tensor in batch]))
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


def _trace(
    call: FlatCall,
    example: Sequence[Tensor],
    axes: Sequence[_axes.Axis],
    output_names: Sequence[str],
    opset: int,
) -> Any:
    shapes: list[dict[int, Any]] = [{} for _ in example]
    for axis in axes:
        shapes[axis.input][axis.number] = torch.export.Dim.AUTO
    try:
        with _quiet():
            return torch.onnx.export(
                call,
                tuple(example),
                dynamic_shapes=(tuple(shapes),),
                input_names=call.input_names,
                output_names=output_names,
                opset_version=opset,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ or error
        reason = str(cause).strip().partition("\n")[0]
        raise ExportError(
            f"PyTorch cannot trace {type(call.module).__name__}: {reason}\n"
            "Make torch.export.export accept the module; the error above this one has the line. "
            "A branch on a tensor's values needs torch.cond or torch.where."
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide torch's remarks on its own internals; comparing with the module is the real check."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _tidied(program: Any) -> ir.Model:
    """Optimise, with weights under their state dict's names and no trace of the source files."""
    model: ir.Model = program.model
    passes.CommonSubexpressionEliminationPass()(model)
    for weight in list(model.graph.initializers.values()):
        _fold_transpose(weight)
    program.optimize()
    taken = set(ir.convenience.create_value_mapping(model.graph))
    for name, weight in list(model.graph.initializers.items()):
        if (short := name.removeprefix("module.")) not in taken:
            weight.name = short
    passes.ClearMetadataAndDocStringPass()(model)
    for value in ir.convenience.create_value_mapping(model.graph).values():
        value.metadata_props.clear()
    return model


def _fold_transpose(weight: ir.Value) -> None:
    """Store a Linear's weight as MatMul reads it. The optimiser would, under a made-up name."""
    if [node.op_type for node in weight.consumers()] != ["Transpose"]:
        return
    node = weight.consumers()[0]
    if node.outputs[0].is_graph_output() or weight.is_graph_output():
        return
    assert weight.const_value is not None
    assert node.graph is not None
    array = weight.const_value.numpy().transpose(node.attributes.get_ints("perm"))
    weight.const_value = ir.tensor(np.ascontiguousarray(array), name=weight.name)
    weight.shape = ir.Shape(array.shape)
    node.outputs[0].replace_all_uses_with(weight)
    node.graph.remove(node, safe=True)


def _feeds(call: FlatCall, batch: Sequence[Tensor]) -> dict[str, np.ndarray]:
    return {n: t.numpy(force=True) for n, t in zip(call.input_names, batch, strict=True)}


def _compare(net: Net, call: FlatCall, batch: Sequence[Tensor]) -> bool:
    """Refuse a net that differs from the module. Say whether the module takes the batch."""

    def run_module() -> list[np.ndarray]:
        outputs = call.outputs([tensor.clone() for tensor in batch])
        return [tensor.numpy(force=True) for tensor in outputs.values()]

    try:
        expected = run_module()
    except Exception:
        return False
    feeds = _feeds(call, batch)
    where = ", ".join(f"{name} {list(array.shape)}" for name, array in feeds.items())
    remedy = (
        "Its forward may branch on a size or change state between calls. Remove that, or pass "
        "dynamic_shapes={} to export it for one shape."
    )
    try:
        actual = net.run(feeds)
    except (GraphError, ArgumentError) as error:
        raise ExportError(f"the traced module fails on {where}: {error}\n{remedy}") from error
    for index, (name, array) in enumerate(actual.items()):
        if (difference := _difference(expected[index], array)) is None:
            continue
        is_random = _difference(expected[index], run_module()[index]) is not None
        if array.shape != expected[index].shape or not (is_random and _has_random_node(net)):
            raise ExportError(
                f"the traced module is wrong on {where}: output {name!r} {difference}. {remedy}"
            )
    return True


def _has_random_node(net: Net) -> bool:
    draws = ("Random", "Bernoulli", "Multinomial", "Dropout")
    return any(node.op_type.startswith(draws) for node in net.ir.graph.all_nodes())


def _difference(expected: np.ndarray, actual: np.ndarray) -> str | None:
    """Say how two outputs differ by more than two runtimes' rounding, if they do."""
    if expected.shape != actual.shape:
        return f"has shape {list(actual.shape)}, not {list(expected.shape)}"
    if expected.dtype.kind != "f":
        share = np.mean(expected != actual) if expected.size else 0.0
        return f"differs in {share:.0%} of its elements" if share > 0.01 else None
    tolerance = 2e-2 if expected.dtype == np.float16 else 1e-3
    finite = np.isfinite(expected)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return "has its infinities or NaNs elsewhere"
    expected, actual = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
    distance, norm = np.linalg.norm(expected - actual), np.linalg.norm(expected)
    if distance <= tolerance * norm + 1e-6:
        return None
    return f"is off by {distance:.3g}, where its norm is {norm:.3g}"
