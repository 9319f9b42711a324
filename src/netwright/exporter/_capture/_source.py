"""Turn whatever is exported into a float ONNX model, and its samples into checked batches."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import onnx
import onnx_ir as ir

from netwright._extras import needs_extra
from netwright._io.kinds import kind_of
from netwright._onnx import feeds, storage
from netwright._onnx import opset as opsets
from netwright._onnx.passes import with_outputs
from netwright._onnx.walk import ancestors, name_of, opset_of
from netwright._wording import suggestion
from netwright.errors import ArgumentError, ExportError, GraphError
from netwright.exporter import _bfloat16
from netwright.exporter._capture._torch._kernels import plain_pooling
from netwright.graph import Net
from netwright.graph._internal import dialect_of

Shapes = Mapping[str, Sequence[int]]


@dataclass
class Source:
    model: ir.Model  # never changed
    batches: list[dict[str, Any]]
    size: int
    file: Path | None = None  # an ONNX file that holds `model`
    files: Sequence[Path] = ()  # all that were read
    original: ir.Model | None = None  # the user's own, if `model` was moved to another opset
    caffe2: Net | None = None  # what `model` was converted from
    notes: list[str] = field(default_factory=list)
    shapes: Shapes = field(default_factory=dict)  # of inputs that are generated
    timed: Mapping[str, object] | None = None  # the call whose time counts, if not a sample
    others: Sequence[Mapping[str, Any]] = ()  # batches unlike the samples, to calibrate on too
    is_opset_fixed: bool = False
    was_bfloat16: bool = False

    @property
    def reference(self) -> ir.Model:
        """The model that errors are measured against."""
        return self.original or self.model


class TorchOptions(TypedDict):
    dynamic_shapes: object
    input_names: Sequence[str] | None
    output_names: Sequence[str] | None


def open_source(
    source: object,
    samples: Iterable[object] | None,
    shapes: Shapes,
    opset: int | None,
    outputs: Sequence[str] | None,
    for_torch: TorchOptions,
) -> Source:
    if isinstance(samples, Mapping | str | np.ndarray) or hasattr(samples, "detach"):
        raise ArgumentError(
            f"samples is a {type(samples).__name__}, but it is an iterable of batches. "
            "Pass samples=[batch]."
        )
    given = [] if samples is None else list(samples)
    if samples is not None and not given:
        raise ArgumentError("samples is empty. Give at least one batch, or leave it out.")
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module):
        with needs_extra("exporting a PyTorch module"):
            from netwright.exporter._capture._torch._module import capture_module

        model, batches, notes = capture_module(
            source, given, opset=opset, outputs=outputs, **for_torch
        )
        found = Source(model, batches, size_of(model), notes=notes)
    elif named := [name for name, value in for_torch.items() if value is not None]:
        raise ArgumentError(f"{named[0]} is for PyTorch modules. Leave it out, or use Net.rename.")
    else:
        found = _from_net(source, given, shapes, opset)
    found.shapes = shapes
    found = found if outputs is None else keeping(found, outputs)
    return found if opset is None else _in_opset(found, opset)


def _in_opset(source: Source, opset: int) -> Source:
    source.is_opset_fixed = True
    if opset == (old := opset_of(source.model)):
        return source
    notes = [*source.notes, f"converted from opset {old} to {opset}, as asked"]
    model = converted(source.model, opset)
    return replace(source, model=model, original=source.model, file=None, notes=notes)


def _from_net(source: object, given: Sequence[object], shapes: Shapes, opset: int | None) -> Source:
    net, file = _open(source)
    batches = [_by_name(net, batch, number) for number, batch in enumerate(given)]
    for name in shapes.keys() - set(net.inputs):
        raise ArgumentError(
            f"a shape is given for {name!r}, which is no input. {suggestion(name, net.inputs)}"
        )
    if dialect_of(net.ir).is_onnx:
        found = Source(net.ir, batches, size_of(net.ir, file), file)
        if (wide := _bfloat16.computing_in_float32(net.ir)) is not None:
            found = replace(found, model=wide, file=None, was_bfloat16=True)
            found.notes.append("ONNX Runtime lacks bfloat16, so the file takes and gives float32")
            batches = [{name: _wide(array) for name, array in b.items()} for b in batches]
    else:
        from netwright.exporter._capture._caffe2 import lowered

        model, size = lowered(net, batches, shapes, opset)
        found = Source(model, batches, size, caffe2=net)
    found.files = storage.files_of(net.ir)
    found.batches = [feeds.checked(found.model, b, f"samples[{n}]") for n, b in enumerate(batches)]
    return found


def quantisable(source: Source, optimize: str) -> Source:
    """Return the source as schemes take it: without bfloat16, and for speed with plain pooling."""
    if (wide := _bfloat16.with_wide_weights(source.model)) is not None:
        source = replace(source, model=wide, was_bfloat16=True)
    return replace(source, model=plain_pooling(source.model)) if optimize == "speed" else source


def keeping(source: Source, outputs: Sequence[str]) -> Source:
    """Return the source with only these outputs, and only the inputs that they need."""
    names = [name_of(value) for value in source.model.graph.outputs]
    if not outputs or len(set(outputs)) < len(outputs):
        raise ArgumentError(f"outputs is {list(outputs)}. Name each once, of {names}.")
    for name in outputs:
        if name not in names:
            raise ArgumentError(
                f"outputs has {name!r}, which is no output. {suggestion(name, names)}"
            )
    model = with_outputs(source.model, outputs)
    notes = list(source.notes)
    needed = ancestors(model.graph.outputs)
    was_needed = set(map(name_of, ancestors(source.model.graph.outputs)))
    unused = [v for v in feeds.real_inputs(model) if v not in needed and v.name in was_needed]
    for value in unused:
        model.graph.inputs.remove(value)
    if gone := [name_of(value) for value in unused]:
        notes.append(f"the outputs that are kept do not need the inputs {gone}, so those are gone")
    batches = [{n: a for n, a in batch.items() if n not in gone} for batch in source.batches]
    caffe2 = None if source.caffe2 is None else source.caffe2.cut(outputs=outputs)
    return replace(source, model=model, batches=batches, file=None, caffe2=caffe2, notes=notes)


def _open(source: object) -> tuple[Net, Path | None]:
    if isinstance(source, Net):
        return source, None
    if isinstance(source, onnx.ModelProto):
        return Net(source), None
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(
            f"a {type(source).__name__} cannot be exported. "
            "Give a torch.nn.Module, a Net or a path."
        )
    path = Path(source)
    kind = kind_of(path)
    if kind == "pickle":
        raise ArgumentError(
            f"{path} is from torch.save or TorchScript, and loading it runs its code. If you trust "
            "it, pass the module: nw.export(torch.jit.load(path), ...) for TorchScript."
        )
    if kind == "caffe2":
        from netwright import caffe2

        return caffe2.load(path), None
    return Net.load(path), path


def _by_name(net: Net, batch: object, number: int) -> dict[str, object]:
    if not isinstance(batch, Mapping):
        items = batch if isinstance(batch, tuple | list) else (batch,)
        if len(items) != len(net.inputs):
            raise ArgumentError(
                f"samples[{number}] has {len(items)} items, but the net takes {net.inputs}. "
                "Give one for each input, without labels."
            )
        batch = dict(zip(net.inputs, items, strict=True))
    return {name: from_torch(item) for name, item in batch.items()}


def from_torch(item: Any) -> object:
    """Return a tensor as an array, and anything else as it is."""
    if not hasattr(item, "detach"):
        return item
    if str(item.dtype) == "torch.bfloat16":
        return item.float().numpy(force=True).astype(ir.DataType.BFLOAT16.numpy())
    return item.numpy(force=True)


def _wide(item: object) -> object:
    is_narrow = isinstance(item, np.ndarray) and item.dtype.name == "bfloat16"
    return np.asarray(item, np.float32) if is_narrow else item


def size_of(model: ir.Model, file: Path | None = None) -> int:
    """Return the bytes of a model's files, or those that saving it would take."""
    if file is not None:
        return sum(path.stat().st_size for path in (file, *storage.data_files(model)))
    return storage.inlined_size(model)


def converted(model: ir.Model, opset: int) -> ir.Model:
    try:
        return opsets.converted(model, opset)
    except GraphError as error:
        raise ExportError(f"the net cannot go to opset {opset}: {error}") from None
